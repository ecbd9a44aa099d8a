"""Translates the shipped PTX to C, instruction by instruction, for the stand-in driver to run.

It knows the forms that integer, grid-stride kernels use, and refuses any other.
"""

import re

BINARY = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SPECIAL = {"tid": "thread", "ntid": "block_size", "ctaid": "block", "nctaid": "grid_size"}


def c_type(name):
    if name == "pred":
        return "_Bool"
    return f"{'int' if name[0] == 's' else 'uint'}{name[1:]}_t"


def operand(text):
    if special := re.fullmatch(r"%(\w+)\.([xy])", text):
        return f"at->{SPECIAL[special[1]]}_{special[2]}"
    if parameter := re.fullmatch(r"\w+_param_(\d+)", text):
        return f"(uint64_t)parameters[{parameter[1]}]"
    return text[1:] if text.startswith("%") else f"{int(text, 0) % 2**64}ull"


def compute(name, parts, sources):
    """The value of an instruction that has one destination and touches no memory."""
    kind = parts[-1]
    a, b = [*(f"({c_type(kind)}){source}" for source in sources), None][:2]
    # Wrapping arithmetic is done unsigned, since signed overflow is undefined in C.
    x, y, z = [*(f"(uint64_t){source}" for source in sources), None, None][:3]
    if name == "mul" and parts[0] == "wide":
        wide = c_type(f"{kind[0]}{2 * int(kind[1:])}")
        return f"({wide}){a} * ({wide}){b}"
    if name in ("mul", "mad") and parts[0] != "lo":
        raise NotImplementedError(parts)
    if name in BINARY:
        return f"{x} {BINARY[name]} {y}"
    if name in ("shl", "shr"):
        # PTX clamps a shift to the width, where C leaves it undefined.
        amount, last = f"(uint32_t){sources[1]}", int(kind[1:]) - 1
        shifted = f"{x} << {amount}" if name == "shl" else f"{a} >> {amount}"
        return f"{amount} <= {last} ? {shifted} : {f'{a} >> {last}' if kind[0] == 's' else 0}"
    return {
        "mov": lambda: a,
        "cvta": lambda: a,
        "cvt": lambda: f"({c_type(parts[0])}){a}",
        "mad": lambda: f"{x} * {y} + {z}",
        "div": lambda: f"{a} / {b}",
        "rem": lambda: f"{a} % {b}",
        "neg": lambda: f"-{x}",
        "not": lambda: f"!{a}" if kind == "pred" else f"~{x}",
        "min": lambda: f"{a} < {b} ? {a} : {b}",
        "max": lambda: f"{a} > {b} ? {a} : {b}",
        "selp": lambda: f"{sources[2]} ? {a} : {b}",
        "setp": lambda: f"{a} {COMPARISONS[parts[0]]} {b}",
    }[name]()


def access(name, parts, rest):
    """A load or a store. Each global one goes through the driver's check of range and alignment."""
    base, offset = re.search(r"\[(%?\w+)(?:\+(-?\d+))?\]", rest).groups()
    values = [operand(it) for it in re.findall(r"%\w+|-?\d+", re.sub(r"\[.*\]", "", rest))]
    element, size = c_type(parts[-1]), len(values) * int(parts[-1][1:]) // 8
    if parts[0] == "param":
        where = f"{operand(base)} + {offset or 0}"
    else:
        assert parts[0] == "global", parts
        where = f"reach({operand(base)} + {offset or 0}, {size}, {size})"
    moves = [
        f"{it} = p[{n}];" if name == "ld" else f"p[{n}] = {it};" for n, it in enumerate(values)
    ]
    return f"{{ {element} *p = ({element} *)({where}); {' '.join(moves)} }}"


def statement(line):
    if label := re.fullmatch(r"\$(\w+):", line):
        return f"{label[1]}:;"
    if declared := re.fullmatch(r"\.reg \.(\w+)\s+%(\w+)<(\d+)>;", line):
        names = (f"{declared[2]}{number}" for number in range(int(declared[3])))
        return f"{c_type(declared[1])} {', '.join(names)};"
    if guarded := re.fullmatch(r"@(!?)%(\w+) (.*)", line):
        return f"if ({guarded[1]}{guarded[2]}) {statement(guarded[3])}"
    opcode, rest = re.fullmatch(r"([\w.]+)\s*(.*);", line).groups()
    name, *parts = opcode.split(".")
    if name == "ret":
        return "return;"
    if name == "bra":
        return f"goto {rest[1:]};"
    if name in ("ld", "st"):
        return access(name, parts, rest)
    target, *sources = (operand(it.strip()) for it in rest.split(","))
    return f"{target} = {compute(name, parts, sources)};"


def translate(ptx):
    """C for each kernel, a table of them all, and the PTX itself as `shipped_ptx`."""
    code, table = [], []
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\{(.*?)\n\}", ptx, re.DOTALL)
    for name, parameters, body in entries:
        lines = [line.partition("//")[0].strip() for line in body.splitlines()]
        code += [f"static void {name}(void **parameters, const struct place *at) {{"]
        code += [statement(it) for it in lines if it and not it.startswith(".pragma")] + ["}"]
        declared = re.findall(r"\.[bus](\d+) \w+(?:\[(\d+)\])?", parameters)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        table.append(f'{{"{name}", {name}, {{{", ".join(map(str, sizes))}}}}}')
    code.append(f"static const struct kernel kernels[] = {{{', '.join(table)}}};")
    code.append(f"static const char shipped_ptx[] = {{{', '.join(map(str, ptx.encode()))}, 0}};")
    return "\n".join(code)

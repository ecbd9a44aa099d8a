"""Which Rust files use which, with re-exports followed to the file that defines a name.

python tests/source/imports.py    # prints the circles, and the type names that are used twice
"""

import collections
import functools
import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
NOISE = re.compile(
    r'//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"' + r"|'(?:\\.|[^'\\])'", flags=re.DOTALL
)
INLINE_TESTS = re.compile(r"#\[cfg\((?:all\()?test[^]]*\]\s*mod \w+ \{.*", flags=re.DOTALL)
USE = re.compile(r"\buse\s+([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
TYPE = re.compile(r"^(?:pub\S* (?:\S+\) )?)?(?:struct|enum|trait|type|union) (\w+)", re.MULTILINE)


@functools.cache
def modules():
    """Each module's code without comments, strings and tests, by its path."""
    found = {}
    for file in sorted(SOURCE.rglob("*.rs")):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        if parts[-1] not in ("main", "tests"):
            code = INLINE_TESTS.sub("", NOISE.sub(" ", file.read_text()))
            found[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = code
    return found


def branches(tree):
    """The name that each branch of a `use` brings in, and its path."""
    prefixes, path, alias = [()], (), None
    for token in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield alias or whole[-1], whole
            path, alias = (), None
            prefixes = prefixes[:-1] if token == "}" else prefixes
        elif token.startswith("as "):
            alias = token[3:]
        else:
            path += (token,)


@functools.cache
def imports(module):
    return dict(it for tree in USE.findall(modules()[module]) for it in branches(tree))


def home(module, path):
    """The module that defines what `path` names when it is written in `module`."""
    if not path:
        return module
    first, rest = path[0], path[1:]
    if first in ("crate", "self", "super"):
        return home({"crate": (), "self": module, "super": module[:-1]}[first], rest)
    if (*module, first) in modules():
        return home((*module, first), rest)
    imported = imports(module).get(first, (first,))
    return module if imported[0] == first else home(module, imported + rest)


def uses(module):
    """The other modules whose items it uses. To pass a name on is not to use it."""
    code = modules()[module]
    own = re.sub(r"\bpub\S* (?:\S+\) )?use\s+[^;]+;|\bmod \w+;", "", code)
    words = set(re.findall(r"\w+", own))
    paths = [path for name, path in imports(module).items() if name in words or name == "*"]
    paths += [tuple(it.split("::")) for it in PATH.findall(USE.sub("", own))]
    return {home(module, path) for path in paths} - {module}


def circles():
    """Circles of modules, enough of them to touch every tangle."""
    graph, found = {module: uses(module) for module in modules()}, []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" -> ".join("/".join(module) for module in circle))
            graph[circle[0]].remove(circle[1])


def repeated_types():
    """The type names that several files define, with those files."""
    homes = collections.defaultdict(set)
    for module, code in modules().items():
        for name in TYPE.findall(code):
            homes[name].add("/".join(module))
    return {name: sorted(files) for name, files in homes.items() if len(files) > 1}


if __name__ == "__main__":
    print(*circles(), sep="\n")
    for name, files in sorted(repeated_types().items()):
        print(f"{name}:", *files)

//! Jinja compiled so that no source overflows the stack, for recipes and chat templates alike.
//!
//! minijinja recurses over a source's syntax tree and over its values, and bounds neither's depth.

use std::collections::BTreeMap;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, tests};

use super::example::{items, pairs};
use crate::frozen::MAX_JSON_DEPTH;

const MAX_OPERATORS: usize = 1000;
const MAX_BRANCHES: usize = 250;

/// The filter that checks what a namespace is given. No template can spell its name.
const STORE: &str = "(store)";

self_cell::self_cell!(
    /// A compiled expression or template, with its source.
    pub struct JinjaCode {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
);

pub fn install(environment: &mut Environment) {
    environment.add_filter(STORE, store);
}

impl JinjaCode {
    /// A template in some `syntax`, or without one an expression. `edit` may change its instructions.
    pub fn compile(
        source: &str,
        syntax: Option<SyntaxConfig>,
        edit: impl FnOnce(&mut Instructions),
    ) -> Result<Self, Error> {
        check_depth(source, syntax.is_none())?;
        Self::try_new(source.to_owned(), |source| {
            let mut generator = CodeGenerator::new("", source);
            match syntax {
                Some(syntax) => generator.compile_stmt(&machinery::parse(source, "", syntax)?),
                None => generator.compile_expr(&machinery::parse_expr(source)?),
            }
            let mut code = generator.finish().0;
            edit(&mut code);
            filter_operands(&mut code, |it| matches!(it, Instruction::SetAttr(_)).then_some(STORE));
            Ok(code)
        })
    }

    /// An expression's value and a template's text. `look` sees the state that it ends in.
    pub fn run(
        &self,
        environment: &Environment,
        variables: Value,
        look: impl FnOnce(&State),
    ) -> Result<(Value, String), Error> {
        let (mut text, blocks) = (String::new(), BTreeMap::new());
        let (code, out) = (self.borrow_dependent(), &mut machinery::make_string_output(&mut text));
        let (value, state) =
            machinery::eval(environment, code, variables, &blocks, out, AutoEscape::None)?;
        look(&state);
        Ok((value.unwrap_or_default(), text))
    }
}

/// Whether an instruction goes by the truth of its one operand.
pub fn tests_truth(instruction: &Instruction) -> bool {
    use Instruction::*;
    matches!(instruction, Not | JumpIfFalse(_) | JumpIfFalseOrPop(_) | JumpIfTrueOrPop(_))
}

/// Passes the operands of some instructions, as a list, through the filter that `choose` names. Each
/// has two, unless it [`tests_truth`].
///
/// The engine has no hook for that. So each such instruction is moved behind the program's end,
/// after a call of the filter, and a jump takes its place.
pub fn filter_operands(
    code: &mut Instructions,
    choose: impl Fn(&mut Instruction) -> Option<&'static str>,
) {
    use Instruction::*;
    let end = code.add(Jump(u32::MAX));
    for at in 0..end {
        let instruction = code.get_mut(at).expect("it lies before the end");
        let Some(filter) = choose(instruction) else { continue };
        let (moved, line) = (instruction.clone(), code.get_line(at).unwrap_or(0) as u16);
        let count = if tests_truth(&moved) { 1 } else { 2 };
        let detour = code.add_with_line(BuildList(Some(count)), line);
        // Unpacking leaves a list's first item on top of the stack.
        let filtered = [ApplyFilter(filter, Some(1), u8::MAX), UnpackList(count)];
        for it in
            filtered.into_iter().chain((count == 2).then_some(Swap)).chain([moved, Jump(at + 1)])
        {
            code.add_with_line(it, line);
        }
        *code.get_mut(at).expect("it lies before the end") = Jump(detour);
    }
}

/// The tree has a level for each operator of a chain and for each `elif`. Any other fault is left
/// to the parser.
fn check_depth(source: &str, is_expression: bool) -> Result<(), Error> {
    let (mut operators, mut branches) = (0, 0);
    let tokens = machinery::tokenize(source, is_expression, SyntaxConfig::default());
    for (token, _) in tokens.map_while(Result::ok) {
        use Token::*;
        match token {
            VariableStart | BlockStart => operators = 0,
            Ident("elif") => branches += 1,
            Ident("and" | "or" | "not" | "if" | "is") => operators += 1,
            Dot | Pipe | Tilde | BracketOpen | ParenOpen => operators += 1,
            Plus | Minus | Mul | Div | FloorDiv | Pow | Mod => operators += 1,
            _ => {}
        }
        if operators > MAX_OPERATORS || branches > MAX_BRANCHES {
            let message = format!(
                "the limits are {MAX_OPERATORS} operators in an expression and {MAX_BRANCHES} elif \
                 in a template: use a list or a map, as in \"id in [1, 2, 3]\""
            );
            return Err(Error::new(ErrorKind::SyntaxError, message));
        }
    }
    Ok(())
}

/// Only through a namespace can a loop nest a value ever deeper, or within itself.
fn store(state: &State, operands: &Value) -> Result<Value, Error> {
    let (mut value, namespace) = (operands.get_item_by_index(0)?, operands.get_item_by_index(1)?);
    // A sum or a slice of lists only refers to them, which nests too.
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    if is_list && value.downcast_object_ref::<Tuple>().is_none() {
        let charged = items(&value).map(|item| state.consume_fuel(1).map(|()| item));
        value = charged.collect::<Result<Vec<_>, _>>()?.into();
    }
    check_nesting(state, &value, &namespace, 0)?;
    Ok(vec![value, namespace].into())
}

fn check_nesting(state: &State, value: &Value, within: &Value, depth: usize) -> Result<(), Error> {
    if value.as_object().is_none() {
        return Ok(());
    } else if depth > MAX_JSON_DEPTH || tests::is_sameas(value, within) {
        let message = format!("a namespace holds a value over {MAX_JSON_DEPTH} deep");
        return Err(Error::new(ErrorKind::InvalidOperation, message));
    }
    state.consume_fuel(1 + value.len().unwrap_or(0) as u64 / 4)?;
    let check = |inner: Value| check_nesting(state, &inner, within, depth + 1);
    match value.kind() {
        ValueKind::Map => pairs(value).flat_map(<[Value; 2]>::from).try_for_each(check),
        _ => items(value).try_for_each(check),
    }
}

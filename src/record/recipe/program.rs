//! The Jinja that recipes are written in, compiled.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::sync::LazyLock;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value, escape_formatter};

use super::false_cells;
use super::fields::{FieldPath, Fields, ITEM, RawFields};
use super::operands::{self, Converted, OperatorKind, Unlike};
use crate::error::{Result, error};
use crate::frozen::TEMPLATE_FUEL;
use crate::record::error::{RecordError, bad};
use crate::record::jinja::{self, JinjaCode};
use crate::record::python;
use crate::record::revision::{Revision, Revisions};
use crate::text::excerpt;

const DEFAULT_FILTERS: [&str; 2] = ["default", "d"];

/// Jinja as Python has it, except that `none`, `defined` and `default` treat null and missing
/// values alike.
static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(syntax());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(TEMPLATE_FUEL));
    jinja::install(&mut environment);
    python::install(&mut environment);
    operands::install(&mut environment);
    false_cells::install(&mut environment);
    // Printing a null is an error, because nobody means to train on the word "None".
    environment.set_formatter(|out, state, value| match value.is_none() {
        true => Err(Error::from(ErrorKind::UndefinedError)),
        false => escape_formatter(out, state, &python::printed(value)),
    });
    let is_absent = |value: &Value| value.is_undefined() || value.is_none();
    environment.add_test("none", is_absent);
    environment.add_test("defined", move |value: &Value| !is_absent(value));
    let default =
        move |state: &mut State, value: &Value, other: Option<Value>, if_false: Option<bool>| {
            let is_false = if_false == Some(true) && !false_cells::tested(state, value).is_true();
            if is_absent(value) || is_false { other.unwrap_or("".into()) } else { value.clone() }
        };
    DEFAULT_FILTERS.into_iter().for_each(|name| environment.add_filter(name, default));
    environment
});

/// An expression, or one string of a template.
pub struct Program {
    /// The name of the setting, for messages.
    pub setting: &'static str,
    is_expression: bool,
    code: JinjaCode,
    /// The fields that it reads.
    pub paths: BTreeSet<FieldPath>,
    /// Those that it both tests and prints.
    pub printed_conditions: Vec<FieldPath>,
    /// The keys that it takes from the items of lists, as in `turns[0].text` or in a loop.
    pub item_keys: BTreeSet<String>,
}

impl Program {
    pub fn compile(setting: &'static str, source: &str, is_expression: bool) -> Result<Self> {
        let compile = || {
            let (mut paths, mut looped) = (BTreeSet::new(), BTreeSet::new());
            let (mut tested, mut printed) = (BTreeSet::new(), BTreeSet::new());
            let code = JinjaCode::compile(source, (!is_expression).then(syntax), |code| {
                for (path, end) in paths_in(code) {
                    tested.extend(is_tested(code, end).then(|| path.clone()));
                    printed.extend(is_printed(code, end).then(|| path.clone()));
                    paths.insert(path);
                }
                looped.extend(loop_variables(code));
                jinja::filter_operands(code, filter_for);
            })?;
            let names = match is_expression {
                true => ENVIRONMENT.compile_expression(source)?.undeclared_variables(false),
                false => ENVIRONMENT.template_from_str(source)?.undeclared_variables(false),
            };
            let is_function = |name: &str| ENVIRONMENT.globals().any(|(global, _)| global == name);
            let is_field = |path: &FieldPath| names.contains(&path[0]) && !is_function(&path[0]);
            // A loop may also go through objects that the program has made.
            let makes_objects =
                ["groupby", "dict(", "':", "\":"].iter().any(|it| source.contains(it));
            let of_items =
                paths.iter().flat_map(|path| match path.iter().position(|it| it == ITEM) {
                    _ if looped.contains(&path[0]) && !makes_objects => &path[1..],
                    Some(at) if is_field(path) => &path[at..],
                    _ => &[],
                });
            let item_keys = of_items.filter(|key| *key != ITEM).cloned().collect();
            let up_to_item =
                |path: FieldPath| path.into_iter().take_while(|key| key != ITEM).collect();
            let paths = paths.into_iter().filter(is_field).map(up_to_item).collect();
            let printed_conditions = tested.intersection(&printed).cloned().collect();
            Ok(Self { setting, is_expression, code, paths, printed_conditions, item_keys })
        };
        compile().map_err(|cause| error!(Settings, "{setting}: {}", describe(&cause)))
    }

    /// An expression's value, or a template's text, for a `record` that `fields` picked from `raw`.
    pub fn run(
        &self,
        (fields, raw): (&Fields, &RawFields),
        record: &Value,
        revisions: &mut Revisions,
    ) -> Result<(Value, String), RecordError> {
        let outcome = self.code.run(&ENVIRONMENT, record.clone(), |state| {
            revisions.note_if(state.get_extension::<Converted>().is_some(), Revision::TextAsNumber);
        });
        let outcome = outcome.and_then(|made| match self.is_expression && made.0.is_undefined() {
            true => Err(ErrorKind::UndefinedError.into()),
            false => Ok(made),
        });
        let setting = self.setting;
        outcome.map_err(|cause| match cause.kind() {
            _ if is_about_undefined(&cause) => {
                let cure = match self.is_expression {
                    true => "test it first, as in \"x is defined and x > 1\"",
                    false => "give a default, as in {{ x | default('') }}",
                };
                bad!("{setting}: {}. To allow that, {cure}", fields.explain_undefined(record, raw))
            }
            _ if cause.source().is_some_and(|it| it.is::<Unlike>()) => {
                bad!("{setting}: {}", cause.detail().unwrap_or_default()).by(Revision::TextAsNumber)
            }
            ErrorKind::OutOfFuel => bad!("{setting} passes its limit of work").costly(),
            _ => bad!("{setting} fails: {}", describe(&cause)),
        })
    }
}

fn syntax() -> SyntaxConfig {
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build();
    syntax.expect("the delimiters are the usual ones")
}

/// Arithmetic on an undefined value is an invalid operation, whose detail names the types.
fn is_about_undefined(error: &Error) -> bool {
    let names_it =
        |detail: &str| detail.contains("unsupported types") && detail.contains("undefined");
    error.kind() == ErrorKind::UndefinedError || error.detail().is_some_and(names_it)
}

fn describe(error: &Error) -> String {
    match error.detail() {
        Some(detail) if error.kind() == ErrorKind::SyntaxError => format!("syntax error: {detail}"),
        Some(detail) => format!("{}: {}", error.kind(), excerpt(detail)),
        None => error.kind().to_string(),
    }
}

/// Each variable that is looked up, with the keys that are then taken from it: as in `meta.lang`,
/// `meta["lang"]`, `meta.get("lang")` or `"lang" in record`. Also the instruction after that.
fn paths_in<'a>(code: &'a Instructions) -> impl Iterator<Item = (FieldPath, u32)> + 'a {
    use Instruction::*;
    let text = |at: u32| match code.get(at)? {
        LoadConst(value) => value.as_str(),
        _ => None,
    };
    let key = move |at: u32| match [0, 1, 2].map(|ahead| code.get(at + ahead)) {
        [Some(GetAttr(name)), ..] => Some((*name, 1)),
        [Some(LoadConst(index)), Some(GetItem), _] if index.is_integer() => Some((ITEM, 2)),
        [_, Some(GetItem | CallMethod("get", Some(2))), _] => Some((text(at)?, 2)),
        [.., Some(CallMethod("get", Some(3)))] => Some((text(at)?, 3)),
        _ => None,
    };
    (0..).map_while(|at| Some((at, code.get(at)?))).filter_map(move |(first, instruction)| {
        let Lookup(name) = instruction else { return None };
        let (mut path, mut at) = (vec![name.to_string()], first + 1);
        while let Some((key, instructions)) = key(at) {
            path.push(key.to_owned());
            at += instructions;
        }
        let is_searched = *name == super::fields::WHOLE && matches!(code.get(first + 1), Some(In));
        path.extend(first.checked_sub(1).filter(|_| is_searched).and_then(text).map(str::to_owned));
        Some((path, at))
    })
}

/// Whether the instructions from `at` on take the truth of a value as it is, and not through `bool`.
fn is_tested(code: &Instructions, at: u32) -> bool {
    match [0, 2].map(|ahead| code.get(at + ahead)) {
        [Some(next), _] if jinja::tests_truth(next) => true,
        [_, Some(Instruction::ApplyFilter(name, Some(3), _))] => DEFAULT_FILTERS.contains(name),
        _ => false,
    }
}

/// Whether the instructions from `at` on write out a value that is true, perhaps through filters or
/// with other text.
fn is_printed(code: &Instructions, mut at: u32) -> bool {
    use Instruction::*;
    loop {
        at = match code.get(at) {
            Some(Emit) => return true,
            Some(Jump(to) | JumpIfTrueOrPop(to)) if *to > at => *to,
            Some(Lookup(_) | LoadConst(_) | GetAttr(_) | GetItem | StringConcat | Add) => at + 1,
            Some(ApplyFilter(..) | CallMethod(..)) => at + 1,
            _ => return false,
        };
    }
}

fn loop_variables<'a>(code: &'a Instructions) -> impl Iterator<Item = String> + 'a {
    (1..).map_while(|at| Some([code.get(at - 1)?, code.get(at)?])).filter_map(|pair| match pair {
        [Instruction::Iterate(_), Instruction::StoreLocal(name)] => Some(name.to_string()),
        _ => None,
    })
}

/// The filter that makes an instruction's operands fit for it. Digits in quotes are marked for it.
fn filter_for(instruction: &mut Instruction) -> Option<&'static str> {
    use Instruction::*;
    let kind = match instruction {
        _ if jinja::tests_truth(instruction) => return Some(false_cells::TESTED),
        Eq | Ne => OperatorKind::Equate,
        Lt | Lte | Gt | Gte => OperatorKind::Order,
        In => OperatorKind::Search,
        // This is a link of a chain such as `1 < x <= 3`. The engine does not export the type of its
        // sign, whose order is `==`, `!=`, the four of order, `in` and `not in`.
        CompareAndPreserve(sign) => match *sign as u8 {
            0..2 => OperatorKind::Equate,
            2..6 => OperatorKind::Order,
            _ => OperatorKind::Search,
        },
        Add => OperatorKind::Add,
        Sub | Mul | Div | IntDiv | Rem | Pow => OperatorKind::Calculate,
        LoadConst(value) if !value.is_number() && operands::number(value).is_some() => {
            *value = Value::from_safe_string(value.to_string());
            return None;
        }
        _ => return None,
    };
    Some(kind.filter())
}

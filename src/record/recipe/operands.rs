//! Text that meets a number in a comparison or a sum.
//!
//! minijinja orders values of different types by their types, so `"2" > 3` and `none < 3` are true
//! there. Every operator, test and filter that compares gets its operands from here first.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters, tests};

use crate::record::example::{items, look_up};
use crate::record::floats;
use crate::text::excerpt;

/// What an operator does with its two operands.
#[derive(Clone, Copy, PartialEq)]
pub enum OperatorKind {
    Equate,
    Order,
    Search,
    Add,
    Calculate,
}

/// A state has this once an operator has got other operands than it did in release 0.2.
pub struct Converted;

impl OperatorKind {
    /// The name of the filter that makes a list of two operands alike. No template can spell it.
    pub fn filter(self) -> &'static str {
        ["(equate)", "(order)", "(search)", "(add)", "(calculate)"][self as usize]
    }

    fn alike(self, state: &mut State, left: &Value, right: &Value) -> Result<[Value; 2], Error> {
        if right.kind() == ValueKind::Seq {
            state.consume_fuel(right.len().unwrap_or(0) as u64 / 2)?;
        }
        let Some(converted) = self.converted(left, right)? else {
            // A threshold is often one of the data's own values.
            if left.is_number() && left == right && floats::moved_in(left) {
                state.get_or_insert_extension(Converted);
            }
            return Ok([left.clone(), right.clone()]);
        };
        state.get_or_insert_extension(Converted);
        Ok(converted)
    }

    /// `None` if the operands are alike as they are.
    fn converted(self, left: &Value, right: &Value) -> Result<Option<[Value; 2]>, Error> {
        use OperatorKind::*;
        use ValueKind::{Bool, Number, Seq, String, Undefined};
        let numbers = || Some([number(left)?, number(right)?]);
        let flag = |text: &Value| truth(text).or_else(|| number(text));
        // The program marks its own digits in quotes as safe, and those are meant as text.
        let is_data = !left.is_safe() && !right.is_safe();
        Ok(match (self, left.kind(), right.kind()) {
            (_, Undefined, _) | (_, _, Undefined) | (Search, _, String) => None,
            (Search, ..) => {
                let is_it = |item: &Value| matches!(Equate.converted(left, item), Ok(Some([one, other])) if one == other);
                items(right).find(is_it).map(|item| [item, right.clone()])
            }
            (Equate | Order, String, Number) | (Equate | Order, Number, String)
                if numbers().is_some() =>
            {
                numbers()
            }
            (Equate, String, Bool | Number) => flag(left).map(|it| [it, right.clone()]),
            (Equate, Bool | Number, String) => flag(right).map(|it| [left.clone(), it]),
            (Equate | Order, Seq, Seq) => self.converted_items(left, right)?,
            (Order, String, String) => {
                numbers().filter(|[one, other]| is_data && one.cmp(other) != left.cmp(right))
            }
            (Order, Number | Bool, Number | Bool) => None,
            (Order, ..) => return Err(unordered(left, right)),
            (Add, String, String) if is_data && numbers().is_some() => {
                let cure = "join them with ~, or add them after | float";
                return Err(invalid(format!("{left} + {right} may be a sum or a text: {cure}")));
            }
            (Add | Calculate, Number, Number) => None,
            (Add | Calculate, ..) => numbers().filter(|_| is_data),
            (Equate, ..) => None,
        })
    }

    fn converted_items(self, left: &Value, right: &Value) -> Result<Option<[Value; 2]>, Error> {
        let mut lists = [left, right].map(|list| Vec::from_iter(items(list)));
        let ([ones, others], mut is_changed) = (&mut lists, false);
        for (one, other) in
            ones.iter_mut().zip(others).filter(|(it, _)| it.kind() != ValueKind::Seq)
        {
            if let Some(converted) = self.converted(one, other)? {
                ([*one, *other], is_changed) = (converted, true);
            }
        }
        Ok(is_changed.then(|| lists.map(Value::from)))
    }
}

pub fn install(environment: &mut Environment) {
    use OperatorKind::*;
    for operation in [Equate, Order, Search, Add, Calculate] {
        environment.add_filter(operation.filter(), move |state: &mut State, pair: &Value| {
            let [left, right] = [0, 1].map(|at| pair.get_item_by_index(at));
            operation.alike(state, &left?, &right?).map(|pair| Value::from(Vec::from(pair)))
        });
    }
    type Verdict = fn(&Value, &Value) -> bool;
    let comparisons: [(&[&str], OperatorKind, Verdict); 7] = [
        (&["eq", "equalto", "=="], Equate, tests::is_eq),
        (&["ne", "!="], Equate, tests::is_ne),
        (&["lt", "lessthan", "<"], Order, tests::is_lt),
        (&["le", "<="], Order, tests::is_le),
        (&["gt", "greaterthan", ">"], Order, tests::is_gt),
        (&["ge", ">="], Order, tests::is_ge),
        (&["divisibleby"], Order, tests::is_divisibleby),
    ];
    for (names, operation, verdict) in comparisons {
        for &name in names {
            environment.add_test(name, move |state: &mut State, left: &Value, right: &Value| {
                // Unlike an operator, a test takes a missing value.
                if operation == Order && (left.is_undefined() || right.is_undefined()) {
                    return Err(Error::from(ErrorKind::UndefinedError));
                }
                operation.alike(state, left, right).map(|[left, right]| verdict(&left, &right))
            });
        }
    }
    environment.add_test("in", |state: &mut State, item: &Value, list: &Value| {
        let [item, list] = Search.alike(state, item, list)?;
        tests::is_in(state, &item, &list)
    });
    for (name, verdict) in [("odd", tests::is_odd as fn(Value) -> bool), ("even", tests::is_even)] {
        environment.add_test(name, move |state: &mut State, value: &Value| {
            Order.alike(state, value, &2.into()).map(|[value, _]| verdict(value))
        });
    }
    for (name, verdict) in
        [("true", tests::is_true as fn(&Value) -> bool), ("false", tests::is_false)]
    {
        environment.add_test(name, move |state: &mut State, value: &Value| {
            let Some(spelled) = truth(value) else { return verdict(value) };
            state.get_or_insert_extension(Converted);
            verdict(&spelled)
        });
    }
    type Ranking = fn(&State, Value, Kwargs) -> Result<Value, Error>;
    let rankings: [(_, Ranking); 3] =
        [("min", filters::min), ("max", filters::max), ("sort", filters::sort)];
    for (name, rank) in rankings {
        environment.add_filter(name, move |state: &State, list: Value, options: Kwargs| {
            check_ranked(state, &list, options.peek("attribute")?)?;
            rank(state, list, options)
        });
    }
}

/// Refuses a list whose order as text is not its order as numbers.
fn check_ranked(state: &State, list: &Value, attribute: Option<&str>) -> Result<(), Error> {
    let key = |item: Value| attribute.map_or(Some(item.clone()), |path| look_up(&item, path));
    let mut keys = Vec::new();
    for item in items(list) {
        state.consume_fuel(1)?;
        keys.extend(key(item).filter(|it| it.is_number() || it.as_str().is_some()));
    }
    keys.sort();
    let are_numbers = keys.iter().all(|it| number(it).is_some());
    let is_amiss = |pair: &&[Value]| {
        pair[0].kind() != pair[1].kind() || (are_numbers && number(&pair[0]) > number(&pair[1]))
    };
    keys.windows(2).find(is_amiss).map_or(Ok(()), |pair| {
        let [one, other] = [0, 1].map(|at| shown(&pair[at]));
        Err(invalid(format!("{one} and {other} would be ranked as text: use map('float') first")))
    })
}

/// The number that a value is or spells.
pub fn number(value: &Value) -> Option<Value> {
    let Some(text) = value.as_str().map(str::trim) else {
        return value.is_number().then(|| value.clone());
    };
    let fraction = || text.parse().ok().filter(|it: &f64| !it.is_nan()).map(Value::from);
    text.parse::<i64>().map(Value::from).ok().or_else(fraction)
}

/// The boolean that a text spells.
pub fn truth(value: &Value) -> Option<Value> {
    let text = value.as_str()?.trim();
    [false, true].into_iter().find(|it| text.eq_ignore_ascii_case(&it.to_string())).map(Value::from)
}

pub fn shown(value: &Value) -> String {
    match value.as_str() {
        Some(text) => format!("{:?}", excerpt(text)),
        None if value.is_none() => "null".into(),
        None => excerpt(&value.to_string()),
    }
}

fn unordered(left: &Value, right: &Value) -> Error {
    let cure = "test it first, or give it a default";
    invalid(format!("{} cannot be ordered against {}: {cure}", shown(left), shown(right)))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message).with_source(Unlike)
}

/// The source of this file's errors, by which they are told from those that 0.2 had too.
#[derive(Debug)]
pub struct Unlike;

impl std::error::Error for Unlike {}

impl std::fmt::Display for Unlike {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("unlike operands")
    }
}

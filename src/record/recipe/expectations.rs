//! What each field of an expression is used as, going by the syntax tree.
//!
//! A cell of CSV has no type, so this decides whether it is a number, a boolean, null or text.

use std::collections::BTreeMap;

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};
use minijinja::machinery::parse_expr;
use minijinja::value::ValueKind;

/// What a field must be for its uses to make sense. If its uses differ, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expected {
    Anything,
    /// The field is searched, indexed or filtered, so a cell of digits is still text.
    AsWritten,
    /// The field is ordered against something that is not a literal, so it cannot be null.
    Ordered,
    Text,
    /// A string that spells a number is that number, and any other value stays as it is.
    NumberIfSpelled,
    /// The field is only tested for being equal to a number, which null simply is not.
    NumberOrNull,
    Number,
}

/// What an expression expects of each field, by the keys that lead to the field.
#[derive(Default)]
pub struct Expectations {
    direct: BTreeMap<Vec<String>, Expected>,
    /// What release 0.2 overlooked: fields behind `default`, `get` or `or`, and beside `== -1`.
    overlooked: BTreeMap<Vec<String>, Expected>,
}

impl Expectations {
    pub fn of(expression: &str, expected: Expected) -> Result<Self, minijinja::Error> {
        let mut found = Self::default();
        found.visit(&parse_expr(expression)?, expected);
        Ok(found)
    }

    /// Each field with what is expected of it, and whether release 0.2 overlooked that.
    pub fn into_list(self) -> impl Iterator<Item = (Vec<String>, Expected, bool)> {
        let Self { direct, mut overlooked } = self;
        overlooked.retain(|path, expected| match direct.get(path) {
            Some(Expected::Text) => false,
            Some(_) => *expected != Expected::Anything,
            None => true,
        });
        let direct = direct.into_iter().map(|(path, expected)| (path, expected, false));
        direct.chain(overlooked.into_iter().map(|(path, expected)| (path, expected, true)))
    }

    /// `expected` is what the surrounding expression needs the value of `node` to be.
    fn visit(&mut self, node: &Expr, expected: Expected) {
        use Expected::{Anything, AsWritten};
        if let Some(path) = path(node) {
            if expected == Expected::NumberIfSpelled {
                raise(&mut self.overlooked, path.clone(), expected);
                return raise(&mut self.direct, path, Anything);
            }
            return raise(&mut self.direct, path, expected);
        }
        let is_passed_on = self.pass_on(node, expected);
        match node {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::BinOp(it) => self.visit_operands(&it.op, [&it.left, &it.right], expected),
            Expr::Compare(chain) => {
                let lefts = std::iter::once(&chain.expr).chain(chain.ops.iter().map(|it| &it.expr));
                for (left, right) in lefts.zip(&chain.ops) {
                    let sign = match right.op {
                        CompareOpKind::Eq | CompareOpKind::Ne => BinOpKind::Eq,
                        CompareOpKind::In | CompareOpKind::NotIn => BinOpKind::In,
                        _ => BinOpKind::Lt,
                    };
                    self.visit_operands(&sign, [left, &right.expr], Anything);
                }
            }
            Expr::UnaryOp(it) if matches!(it.op, UnaryOpKind::Neg) => {
                self.visit(&it.expr, expected)
            }
            Expr::UnaryOp(it) => self.visit(&it.expr, Anything),
            Expr::IfExpr(it) => {
                self.visit_all([&it.test_expr, &it.true_expr].into_iter().chain(&it.false_expr))
            }
            Expr::Test(it) => self.visit_all(arguments(&it.args).chain([&it.expr])),
            Expr::Filter(it) => {
                let subject = it.expr.as_ref().filter(|it| !is_passed_on || path(it).is_none());
                subject.into_iter().for_each(|subject| self.visit(subject, AsWritten));
                self.visit_all(arguments(&it.args));
            }
            Expr::Call(it) => {
                if let Expr::GetAttr(method) = &it.expr {
                    self.visit(&method.expr, AsWritten);
                }
                self.visit_all(arguments(&it.args));
            }
            Expr::GetAttr(it) => self.visit(&it.expr, AsWritten),
            Expr::GetItem(it) => {
                self.visit(&it.expr, AsWritten);
                self.visit(&it.subscript_expr, Anything);
            }
            Expr::Slice(it) => {
                self.visit(&it.expr, AsWritten);
                self.visit_all([&it.start, &it.stop, &it.step].into_iter().flatten());
            }
            Expr::List(it) => self.visit_all(&it.items),
            Expr::Tuple(it) => self.visit_all(&it.items),
            Expr::Map(it) => self.visit_all(it.keys.iter().chain(&it.values)),
        }
    }

    fn visit_all<'a, 's: 'a>(&mut self, nodes: impl IntoIterator<Item = &'a Expr<'s>>) {
        nodes.into_iter().for_each(|node| self.visit(node, Expected::Anything));
    }

    fn visit_operands(&mut self, sign: &BinOpKind, [left, right]: [&Expr; 2], result: Expected) {
        use BinOpKind::*;
        let of = |other: &Expr| match (sign, literal(other)) {
            (Concat | In, _) => Expected::AsWritten,
            (Eq | Ne, Some(ValueKind::Number)) if matches!(other, Expr::UnaryOp(_)) => {
                Expected::NumberIfSpelled
            }
            (Eq | Ne, Some(ValueKind::Number)) => Expected::NumberOrNull,
            (Eq | Ne | Lt | Lte | Gt | Gte, Some(ValueKind::String)) => Expected::Text,
            (Lt | Lte | Gt | Gte | Add | Sub | Mul | Div, Some(ValueKind::Number)) => {
                Expected::Number
            }
            (Lt | Lte | Gt | Gte, _) => Expected::Ordered,
            (ScAnd | ScOr, _) if result == Expected::AsWritten => result,
            (Eq | Ne | ScAnd | ScOr, _) => Expected::Anything,
            (Add | Sub | Mul | Div | FloorDiv | Rem | Pow, _) => result,
        };
        let listed = match (sign, right) {
            (In, Expr::List(list)) => list.items.first(),
            (In, Expr::Tuple(list)) => list.items.first(),
            _ => None,
        };
        match listed {
            Some(first) => self.visit_operands(&Eq, [left, first], Expected::Anything),
            None => self.visit(left, of(right)),
        }
        self.visit(right, of(left));
    }

    /// Notes what is expected of the field whose value `node` passes on, and returns whether it has.
    fn pass_on(&mut self, node: &Expr, expected: Expected) -> bool {
        // These forms are there to allow null. A word is simply not equal to a number.
        let expected = match expected {
            Expected::Number => Expected::NumberOrNull,
            Expected::NumberOrNull | Expected::NumberIfSpelled => Expected::NumberIfSpelled,
            Expected::Anything | Expected::Ordered => Expected::Anything,
            Expected::AsWritten | Expected::Text => return false,
        };
        passed_on(node).map(|path| raise(&mut self.overlooked, path, expected)).is_some()
    }
}

fn raise(known: &mut BTreeMap<Vec<String>, Expected>, path: Vec<String>, expected: Expected) {
    let known = known.entry(path).or_insert(expected);
    *known = expected.max(*known);
}

/// The keys that lead to a field, if `node` is one, such as `meta.lang` or `meta["lang"]`.
fn path(node: &Expr) -> Option<Vec<String>> {
    match node {
        Expr::Var(it) => Some(vec![it.id.to_owned()]),
        Expr::GetAttr(it) => Some([path(&it.expr)?, vec![it.name.to_owned()]].concat()),
        Expr::GetItem(it) => Some([path(&it.expr)?, vec![string(&it.subscript_expr)?]].concat()),
        _ => None,
    }
}

/// The field whose value `node` has, unless that field is missing.
fn passed_on(node: &Expr) -> Option<Vec<String>> {
    match node {
        Expr::Filter(it) if ["default", "d"].contains(&it.name) => passed_on(it.expr.as_ref()?),
        Expr::BinOp(it) if matches!(it.op, BinOpKind::ScOr) => passed_on(&it.left),
        Expr::Call(it) => match &it.expr {
            Expr::GetAttr(method) if method.name == "get" => Some(
                [passed_on(&method.expr)?, vec![string(arguments(&it.args).next()?)?]].concat(),
            ),
            _ => None,
        },
        _ => path(node),
    }
}

fn arguments<'a, 's>(given: &'a [CallArg<'s>]) -> impl Iterator<Item = &'a Expr<'s>> {
    use CallArg::*;
    given.iter().map(|(Pos(it) | Kwarg(_, it) | PosSplat(it) | KwargSplat(it))| it)
}

fn string(node: &Expr) -> Option<String> {
    Some(node.as_const()?.as_str()?.to_owned())
}

/// The kind of a value that is written out, or of a sum or a product that starts with one.
fn literal(node: &Expr) -> Option<ValueKind> {
    use BinOpKind::{Add, Div, Mul, Sub};
    match node {
        Expr::UnaryOp(it) if matches!(it.op, UnaryOpKind::Neg) => Some(ValueKind::Number),
        Expr::BinOp(it) if matches!(it.op, Add | Sub | Mul | Div) => literal(&it.left),
        _ => node.as_const().map(|value| value.kind()),
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn each_use_of_a_field_is_told() {
        let found = Expectations::of(
            r#"a.b >= 3 and 'x\' > 1' == c and record["d e"] < -1 and f not in [1, 2] and g < h
               and i | length > 3 and j.startswith("1") and 'x' in k and l in ['m'] and n
               and 1 < o <= p and q ~ r == 's'"#,
            Expected::Anything,
        )
        .unwrap()
        .direct;
        let of = |path: &str| found[&path.split('.').map(String::from).collect::<Vec<_>>()];
        use Expected::*;
        assert_eq!(
            ["a.b", "c", "record.d e", "f", "g", "h", "i", "j", "k", "l", "n", "o", "p", "q", "r"]
                .map(of),
            [Number, Text, Number, NumberOrNull, Ordered, Ordered]
                .into_iter()
                .chain([
                    AsWritten, AsWritten, AsWritten, Text, Anything, Number, Ordered, AsWritten,
                    AsWritten
                ])
                .collect::<Vec<_>>()[..]
        );
    }

    #[test]
    fn a_comparison_reaches_through_what_passes_a_field_on() {
        let expression = "a | default(0) >= 3 and b.get('c') == 1 and (d or 0) < 1 and e | int > 1";
        let found = Expectations::of(expression, Expected::Anything).unwrap().overlooked;
        let found =
            Vec::from_iter(found.iter().map(|(path, expected)| (path.join("."), *expected)));
        use Expected::*;
        let expected = [("a", NumberOrNull), ("b.c", NumberIfSpelled), ("d", NumberOrNull)];
        assert_eq!(found, expected.map(|(path, expected)| (path.to_owned(), expected)));
    }
}

//! Single records: their spellings, ids, repair and recipes.

use serde_json::Value;

use super::files::show;
use super::input::{byte, pick, until};
use crate::job::{ExampleKeys, HoldoutSetting, RecipeSettings, TemplateSetting};
use crate::record::parser::Parser;
use crate::record::recipe::Recipe;
use crate::record::rules::{Rules, Syntax};
use crate::record::to_strict_json;

const SYNTAXES: &[Syntax] =
    &[Syntax::JsonLines, Syntax::Cells, Syntax::IdLines, Syntax::Paragraphs];

/// Two bytes choose the rules. Then come lines: those of `where` and `template` if the rules have
/// them, and the records.
pub fn records(mut input: &[u8]) {
    let (syntax, flags) = (pick(&mut input, SYNTAXES), byte(&mut input));
    let [has_filter, has_template, has_holdout, prefer_ids, is_nested, was_utf16] =
        std::array::from_fn(|bit| flags >> bit & 1 == 1);
    let mut line = || String::from_utf8_lossy(until(&mut input, b"\n")).into_owned();
    let template =
        |text: String| serde_json::from_str(&text).unwrap_or(TemplateSetting::Text(text));
    let settings = RecipeSettings {
        filter: has_filter.then(&mut line),
        template: has_template.then(&mut line).map(template).filter(|it| !it.strings().is_empty()),
        holdout: has_holdout.then(|| HoldoutSetting::new(0.5, None).unwrap()),
        ..RecipeSettings::default()
    };
    let Ok(recipe) = Recipe::compile(&settings) else { return };
    let rules = Rules {
        syntax,
        text_key: if is_nested { "a.b" } else { "text" },
        example_keys: &ExampleKeys::default(),
        ignored: &recipe.ignored,
        prefer_ids,
        text_only: false,
        wants_pairs: false,
        was_utf16,
        steps: recipe.steps(None),
    };
    let mut used = Parser::default();
    for record in input.split(|&byte| byte == b'\n') {
        // A worker's buffers must carry nothing from one record to the next.
        let shown = show(used.parse(record, rules));
        assert_eq!(shown, show(Parser::default().parse(record, rules)));

        let Ok(value) = serde_json::from_slice::<Value>(record) else { continue };
        let json = str::from_utf8(record).unwrap();
        assert_eq!(to_strict_json(json), (json.to_owned(), false));
        let text = shown.as_ref().and_then(|shown| shown.strip_prefix("text "));
        if let Some(text) = text.filter(|_| flags == 0 && syntax == Syntax::JsonLines) {
            assert_eq!(value.get("text").and_then(Value::as_str).unwrap_or(text), text);
        }
    }
}

//! Cells as lines of a table for a terminal.

/// Each column is as wide as its widest cell. The first `left` are set to the left, and the others
/// to the right.
pub fn align<const COLUMNS: usize>(rows: &[[String; COLUMNS]], left: usize) -> Vec<String> {
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let cell = |(column, text): (usize, &String)| match column < left {
        true if column + 1 == COLUMNS => text.clone(),
        true => format!("{text:<0$}", widths[column]),
        false => format!("{text:>0$}", widths[column]),
    };
    rows.iter().map(|row| Vec::from_iter(row.iter().enumerate().map(cell)).join("  ")).collect()
}

//! String operations that the parsers share.

/// Returns each of `lines` as `(previous, line)`. The first `previous` is empty.
pub fn pair_lines<'a>(lines: &[&'a str]) -> impl Iterator<Item = (&'a str, &'a str)> {
    std::iter::once("").chain(lines.iter().copied()).zip(lines.iter().copied())
}

/// Splits `text` into its leading decimal number and the remainder.
pub fn split_number(text: &str) -> Option<(u32, &str)> {
    let (digits, remainder) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, remainder))
}

/// Sums the numbers that precede one of `labels` in a `summary` such as `1 failed, 2 passed`.
pub fn sum_counts(summary: &str, labels: &[&str]) -> u32 {
    let words = summary.split([' ', ',', ';']);
    (words.clone().zip(words.skip(1)))
        .filter(|(_, label)| labels.contains(label))
        .filter_map(|(count, _)| count.parse().ok())
        .fold(0, u32::saturating_add)
}

/// Returns whether `text` starts with one of `prefixes`.
pub fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

/// Returns the part of `text` before the first `separator`, or all of it if there is none.
pub fn take_before<'a>(text: &'a str, separator: &str) -> &'a str {
    text.split_once(separator).map_or(text, |(before, _)| before)
}

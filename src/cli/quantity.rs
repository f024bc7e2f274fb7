//! Times, counts and sizes, as people type them. Each refusal shows the forms that are read.

use std::num::NonZeroU64;
use std::time::Duration;

/// `90s`, `5m`, `1h30m`, or a bare number of seconds.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let bare = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // `humantime` takes `5M` for months, where people mean minutes or millions.
    bare.or_else(|| humantime::parse_duration(text).ok().filter(|_| !text.contains('M')))
        .ok_or("give a time such as 500ms, 30s, 5m or 1h")
}

pub(super) fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or("give a time longer than 0")
}

pub(super) fn count<T: TryFrom<NonZeroU64>>(text: &str) -> Result<T, &'static str> {
    let count = scaled(&text.to_lowercase(), 1000).and_then(|count| count.try_into().ok());
    count.ok_or("give a whole number above 0, such as 10000, 10_000, 1e4, 10k or 1.5M")
}

pub(super) fn bytes(text: &str) -> Result<NonZeroU64, &'static str> {
    let text = text.to_lowercase();
    let number = text.strip_suffix('b').unwrap_or(&text);
    let bytes =
        number.strip_suffix('i').map_or_else(|| scaled(number, 1000), |it| scaled(it, 1024));
    bytes.ok_or("give a size above 0, such as 500kB, 256MB or 1GiB")
}

/// A whole number, in which a last letter `k`, `m`, `g` or `t` stands for a power of `kilo`.
fn scaled(text: &str, kilo: u32) -> Option<NonZeroU64> {
    let mut prefixes = "kmgt".chars().zip(1..);
    let prefixed = prefixes.find_map(|(prefix, power)| Some((text.strip_suffix(prefix)?, power)));
    let (number, power) = prefixed.unwrap_or((text, 0));
    let number = number.trim().replace('_', "").parse::<f64>().ok()?;
    let value = number * f64::from(kilo).powi(power);
    // In binary, 1.1 times 1000 is not quite 1100.
    let is_whole = (value - value.round()).abs() <= value * 4.0 * f64::EPSILON;
    NonZeroU64::new(value.round() as u64).filter(|_| is_whole && value < u64::MAX as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_sizes_are_read_as_typed_or_refused() {
        for text in ["1100", "1_100", "1.1e3", "1.1k", "1.1K", "0.0011M"] {
            assert_eq!(count::<u64>(text), Ok(1100), "{text}");
        }
        for text in ["", "0", "-5", "1.5", "1,100", "nan", "inf", "1e30", "k", "5MB"] {
            assert!(count::<u64>(text).is_err(), "{text}");
        }
        for (text, size) in [("7", 7), ("256MB", 256_000_000), ("1.5 KiB", 1536), ("2Mi", 2 << 20)]
        {
            assert_eq!(bytes(text).map(u64::from), Ok(size), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_no_unit_of_time() {
        assert_eq!(duration("1h5m"), Ok(Duration::from_secs(3900)));
        assert!(duration("5M").is_err() && duration("1h5M").is_err());
    }
}

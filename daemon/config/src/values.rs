//! Sizes, shares and times, as people type them.

use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Bytes. Memory comes in powers of two, so `4G`, `4 GB` and `4GiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = text[number.len()..].to_ascii_uppercase();
        let number = number.trim().replace('_', "");
        let binary = match unit.as_bytes() {
            [] if number == "0" => return Ok(Self(0)),
            [] if number.parse::<f64>().is_ok_and(|number| number > 0.0) => {
                return Err(format!(
                    "{text} has no unit. Write \"{text}MiB\" or \"{text}GiB\""
                ));
            }
            [prefix @ (b'K' | b'M' | b'G' | b'T'), b'B']
            | [prefix @ (b'K' | b'M' | b'G' | b'T')] => {
                format!("{}iB", char::from(*prefix))
            }
            _ => unit,
        };
        match format!("{number} {binary}").parse::<ByteSize>() {
            Ok(size) if size.0 < u64::MAX => Ok(Self(size.0)),
            _ => Err(format!(
                "{text:?} is not a size. Write it like \"512MiB\" or \"1.5GiB\""
            )),
        }
    }
}

/// A size, or a share of some whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Bytes(u64),
    Percent(f64),
}

impl Amount {
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.strip_suffix('%') else {
            return text.parse().map(|Size(bytes)| Self::Bytes(bytes));
        };
        match number.trim().parse() {
            Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(Self::Percent(percent)),
            _ => Err(format!("{text:?} is not a share from 0% to 100%")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
        // In upper case, "30M" would be months.
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(time) if time <= YEAR => Ok(Self(time)),
            Ok(_) => Err(format!("{text:?} is more than a year")),
            Err(_) => Err(format!(
                "{text:?} is not a time with a unit. Write it like \"90s\", \"30m\" or \"2h\""
            )),
        }
    }
}

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count<const MAX: u32>(pub u32);

impl<const MAX: u32> FromStr for Count<MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(count) if (1..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(format!("{text:?} is not a whole number from 1 to {MAX}")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(pub f32);

impl FromStr for Number {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |_| format!("{text:?} is not a number. Write it like 0.7");
        text.parse().map(Self).map_err(wrong)
    }
}

/// A whole number, which may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whole(pub u32);

impl FromStr for Whole {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |_| format!("{text:?} is not a whole number of 0 or more");
        text.parse().map(Self).map_err(wrong)
    }
}

/// Reads a value from its text, whether or not it was written in quotes.
pub fn parsed<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = String>,
{
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.trim().parse().map_err(D::Error::custom)
}

macro_rules! deserialize_from_text {
    ($($name:ident $(<const $bound:ident>)?),*) => {$(
        impl<'de $(, const $bound: u32)?> Deserialize<'de> for $name $(<$bound>)? {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                parsed(deserializer)
            }
        }
    )*};
}

deserialize_from_text!(Size, Amount, Time, Number, Whole, Count<const MAX>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "4G",
            "4g",
            "4 GiB",
            "4gb",
            "4GB",
            "4Gi",
            "4096M",
            "4\u{a0}GiB",
            "4_096 MiB",
        ] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        assert_eq!("1.5GiB".parse(), Ok(Size(3 << 29)));
        assert_eq!("4096 B".parse(), Ok(Size(4096)));
        assert_eq!("0".parse(), Ok(Size(0)));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        assert!("4".parse::<Size>().unwrap_err().contains("no unit"));
        for text in [
            "",
            "G",
            "1,5GiB",
            "-1G",
            "-1",
            "4 gigs",
            "1.2.3G",
            "99999999999T",
            "25%",
        ] {
            assert!(
                text.parse::<Size>().unwrap_err().contains("not a size"),
                "{text}"
            );
        }
    }

    #[test]
    fn shares_lie_within_the_whole() {
        assert_eq!("12.5 %".parse::<Amount>().unwrap().of(800), 100);
        assert_eq!("1K".parse::<Amount>().unwrap().of(800), 1024);
        for text in ["101%", "-1%", "NaN%", "%", "0.25"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_number_may_stand_in_quotes() {
        let read = |json| serde_json::from_str::<Number>(json).map_err(|it| it.to_string());
        assert_eq!(
            [read("0.7"), read("\"0.7\"")],
            [Ok(Number(0.7)), Ok(Number(0.7))]
        );
        assert!(read("\"0,7\"").unwrap_err().contains("like 0.7"));
    }

    #[test]
    fn times_need_a_unit() {
        for text in ["30m", "30M", "30 min", "1800s", "0.5h"] {
            assert_eq!(text.parse(), Ok(Time(Duration::from_secs(1800))), "{text}");
        }
        assert!("30".parse::<Time>().is_err());
    }
}

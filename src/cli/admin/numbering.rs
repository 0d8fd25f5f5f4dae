//! How a backup shows that it is whole: its lines are numbered, and the last one says that it is.
//!
//! Unlike a closing line, this leaves every line a message, for `jq`, `grep` and `wc`. A filter leaves gaps in the
//! numbers and a cut does not, which tells the two apart.

use serde::Deserialize;

/// Numbers lines. Each is left open until it is known whether another follows.
#[derive(Default)]
pub struct Numbering {
    pub lines: u64,
    /// Ready to be written.
    pub out: Vec<u8>,
}

impl Numbering {
    /// Takes a JSON object without its closing brace.
    pub fn push(&mut self, unclosed: &[u8]) {
        self.close("}\n");
        self.lines += 1;
        self.out.extend_from_slice(unclosed);
        self.out.extend_from_slice(format!(r#","line":{}"#, self.lines).as_bytes());
    }

    pub fn finish(&mut self, is_whole: bool) {
        self.close(if is_whole { ",\"last\":true}\n" } else { "}\n" });
    }

    fn close(&mut self, end: &str) {
        if self.lines > 0 {
            self.out.extend_from_slice(end.as_bytes());
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    Empty,
    /// With an export's last line.
    Last,
    /// With this line, which is where the export put it, but not its last.
    CutShort(u64),
    /// The lines were filtered or sorted, or never had numbers.
    Unknown,
}

/// Follows a backup that is read in parts of whole lines.
#[derive(Default)]
pub struct Reading {
    messages: u64,
    latest: Marks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Marks {
    line: Option<u64>,
    last: bool,
}

impl Reading {
    pub fn push(&mut self, part: &[u8]) {
        let lines = part.split(|byte| *byte == b'\n').map(crate::admin::backup::trim).filter(|line| !line.is_empty());
        if let Some((index, latest)) = lines.enumerate().last() {
            self.messages += index as u64 + 1;
            self.latest = serde_json::from_slice(latest).unwrap_or_default();
        }
    }

    pub fn ending(&self) -> Ending {
        match self.latest {
            _ if self.messages == 0 => Ending::Empty,
            Marks { last: true, .. } => Ending::Last,
            Marks { line: Some(line), .. } if line == self.messages => Ending::CutShort(line),
            _ => Ending::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ending(parts: &[&str]) -> Ending {
        let mut reading = Reading::default();
        parts.iter().for_each(|part| reading.push(part.as_bytes()));
        reading.ending()
    }

    #[test]
    fn a_cut_is_told_from_a_filter() {
        let mut numbering = Numbering::default();
        (0..3).for_each(|_| numbering.push(br#"{"id":"x""#));
        numbering.finish(true);
        let lines: Vec<_> = str::from_utf8(&numbering.out).unwrap().split_inclusive('\n').collect();
        assert_eq!(lines[2], "{\"id\":\"x\",\"line\":3,\"last\":true}\n");

        assert_eq!(ending(&lines), Ending::Last);
        assert_eq!(ending(&lines[1..]), Ending::Last);
        assert_eq!(ending(&[&lines[..2].concat(), "\r\n"]), Ending::CutShort(2));
        assert_eq!(ending(&[&format!("\u{feff}{}", lines[0].replace('\n', "\r\n"))]), Ending::CutShort(1));
        assert_eq!(ending(&lines[1..2]), Ending::Unknown);
        assert_eq!(ending(&[r#"{"id":"x"}"#]), Ending::Unknown);
        assert_eq!(ending(&["\u{feff}\n"]), Ending::Empty);
    }
}

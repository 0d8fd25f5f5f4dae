//! Figures, their medians and ratios, and Markdown.

use std::fmt;

use crate::way::Way;

/// What one trial measured, by column.
#[derive(Default)]
pub struct Figures {
    values: Vec<(String, Option<f64>)>,
    /// Whether the first is worth a ratio between ways.
    is_compared: bool,
}

impl Figures {
    pub fn compared() -> Self {
        Self { is_compared: true, ..Self::default() }
    }

    pub fn with(mut self, name: impl Into<String>, value: impl Into<Option<f64>>) -> Self {
        self.values.push((name.into(), value.into()));
        self
    }

    pub fn and(mut self, more: Self) -> Self {
        self.values.extend(more.values);
        self
    }

    /// Takes the greater of each pair from figures with the same columns.
    pub fn keep_greatest(&mut self, other: &Self) {
        for ((_, value), (_, other)) in self.values.iter_mut().zip(&other.values) {
            *value = value.iter().chain(other).copied().reduce(f64::max);
        }
    }

    pub fn heading(&self) -> String {
        let names = row(self.values.iter().map(|(name, _)| name.clone()));
        format!("{names}\n{}", row(self.values.iter().map(|_| "--:".into())))
    }

    pub fn row(&self) -> String {
        row(self.values.iter().map(|(_, value)| value.map(number).unwrap_or_default()))
    }
}

/// The trials of one scenario. One that failed has no figures.
#[derive(Default)]
pub struct Table {
    trials: Vec<(Way, Option<Figures>)>,
}

impl Table {
    pub fn add(&mut self, way: Way, figures: Option<Figures>) {
        self.trials.push((way, figures));
    }

    /// A way that failed once gets no figures: a median of the rest would hide the failure.
    fn has_failed(&self, way: Way) -> bool {
        self.trials.iter().any(|(other, figures)| *other == way && figures.is_none())
    }

    fn median(&self, way: Way, column: &str) -> Option<f64> {
        let runs = self.trials.iter().filter(|(other, _)| *other == way).flat_map(|(_, figures)| figures);
        let found = runs.flat_map(|figures| &figures.values).filter(|(name, _)| name == column);
        let mut values: Vec<_> = found.filter_map(|(_, value)| *value).collect();
        values.sort_by(f64::total_cmp);
        let (lower, upper) = (values.get(values.len().checked_sub(1)? / 2)?, values.get(values.len() / 2)?);
        (!self.has_failed(way)).then_some((lower + upper) / 2.0)
    }

    /// Each column's name and cells, with the ratios after the first figure. Empty columns are left out.
    fn columns(&self, ways: &[Way]) -> Vec<Vec<String>> {
        let column = |name: &str, cell: &dyn Fn(Way) -> Option<String>| {
            [name.to_owned()].into_iter().chain(ways.iter().map(|&way| cell(way).unwrap_or_default())).collect()
        };
        let label = |way| Some(if self.has_failed(way) { format!("{way} (failed)") } else { way.to_string() });
        let mut columns: Vec<Vec<String>> = vec![column("way", &label)];

        let Some(figures) = self.trials.iter().find_map(|(_, figures)| figures.as_ref()) else { return columns };
        for (index, (name, _)) in figures.values.iter().enumerate() {
            columns.push(column(name, &|way| self.median(way, name).map(number)));
            if index == 0 && figures.is_compared {
                let ratio = |way: Way, base: Option<Way>| {
                    let base = self.median(base.filter(|&base| base != way)?, name)?;
                    Some(format!("{:.2}", self.median(way, name)? / base))
                };
                columns.push(column("× plugin", &|way| ratio(way, way.is_holdover().then_some(Way::Plugin))));
                columns.push(column("× plain", &|way| ratio(way, Some(Way::Plain))));
                columns.push(column("× two queues", &|way| ratio(way, way.ceiling())));
            }
        }
        columns.retain(|cells| cells[1..].iter().any(|cell| !cell.is_empty()));
        columns
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ways = Vec::new();
        for (way, _) in &self.trials {
            if !ways.contains(way) {
                ways.push(*way);
            }
        }
        let mut columns = self.columns(&ways);
        // Padded, so that it reads well in a terminal too.
        for (index, cells) in columns.iter_mut().enumerate() {
            let width = cells.iter().map(|cell| cell.chars().count()).fold(3, usize::max);
            for cell in cells.iter_mut() {
                *cell = if index == 0 { format!("{cell:<width$}") } else { format!("{cell:>width$}") };
            }
            cells.insert(1, if index == 0 { "-".repeat(width) } else { format!("{:->width$}", ":") });
        }
        let lines = (0..ways.len() + 2).map(|line| row(columns.iter().map(|cells| cells[line].clone())));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

fn row(cells: impl Iterator<Item = String>) -> String {
    format!("| {} |", cells.collect::<Vec<_>>().join(" | "))
}

/// A fraction keeps one decimal below 100; anything else is whole, with its thousands set apart.
pub fn number(value: f64) -> String {
    if value.abs() < 100.0 && value.fract() != 0.0 {
        return format!("{value:.1}");
    }
    let mut text = format!("{:.0}", value.abs());
    for place in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(place, ',');
    }
    if value < 0.0 { format!("-{text}") } else { text }
}

/// What the figures were taken with.
pub fn preamble(runs: u32) -> String {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu_info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let runs = if runs == 1 { "One run".into() } else { format!("Medians of {runs} runs") };
    format!("{runs} on {cores} cores ({}), shared with the load generator.", model.unwrap_or(std::env::consts::ARCH))
}

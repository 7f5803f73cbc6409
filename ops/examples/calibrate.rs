//! Fits the cost model's A2 and A3 to timings of real NPUs, and reports on the rows left out:
//! `cargo run --release --example calibrate -- TIMINGS.csv`. docs/cost-model.md has the format.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use shmem_ops::analysis::model::{Machine, Target, simulate};
use shmem_ops::call::Problem;
use shmem_ops::ir::{Elem, Matrix, Plan, Profile};
use shmem_ops::operators::{all_gather, allgather_matmul, matmul};

const BANK_BYTES: usize = 32 << 20;

/// One int8 all-gather and matmul, where each of the ranks has `m` rows.
struct Row {
    ranks: usize,
    shape: [usize; 3],
    /// The matmul alone, then the all-gather alone.
    measured_s: [f64; 2],
}

type Chip = fn(usize) -> Target;
const CHIPS: [(&str, Chip); 2] = [
    ("a2", |ranks| Target::a2(ranks, BANK_BYTES, 20)),
    ("a3", |ranks| Target::a3(ranks, BANK_BYTES, 24)),
];

/// A constant's name, the guess that its fit starts from, and its place.
type Constant = (&'static str, f64, fn(&mut Machine) -> &mut f64);

/// For each half of a row: its name, the most that its median error may be, and what it decides.
const HALVES: [(&str, f64, &[Constant]); 2] = [
    (
        "matmul",
        0.10,
        &[
            ("flops_per_s", 15e12, |machine| &mut machine.flops_per_s),
            ("tile_s", 1e-6, |machine| &mut machine.tile_s),
            ("launch_s", 10e-6, |machine| &mut machine.launch_s),
        ],
    ),
    (
        "all-gather",
        0.25,
        &[
            ("link_bytes_per_s", 28e9, |machine| &mut machine.link_bytes_per_s),
            ("signal_s", 5e-6, |machine| &mut machine.signal_s),
        ],
    ),
];

/// One half of a row, planned with the usual sizes, so that the fit does not depend on the tuning.
struct Timing {
    plan: [Plan; 1],
    profile: Profile,
    measured_s: f64,
}

impl Timing {
    fn new(row: &Row, half: usize, chip: Chip) -> Self {
        let [a, b, out] = operands(row);
        let (ranks, problem): (_, Problem) = match half {
            0 => (1, matmul::problem(out.rows, b, out)),
            _ => (row.ranks, all_gather::problem(a, out.rows)),
        };
        // The timings are of a matmul whose scaling is hidden, so it takes no vector steps here.
        let profile = Profile { cube_adds: true, ..chip(ranks).profile };
        let plan = [problem.plan(&profile, 0)];
        Self { plan, profile, measured_s: row.measured_s[half] }
    }

    /// The modelled time over the measured one.
    fn ratio(&self, machine: &Machine) -> f64 {
        simulate(&self.plan, &self.profile, machine, &mut |_| {}) / self.measured_s
    }
}

fn operands(&Row { ranks, shape: [m, k, n], .. }: &Row) -> [Matrix; 3] {
    let sizes = [(m, k, Elem::I8), (k, n, Elem::I8), (ranks * m, n, Elem::F16)];
    sizes.map(|(rows, cols, elem)| Matrix { rows, cols, elem })
}

/// Scales the constants up and down by ever smaller factors, for the least sum of |log ratio|.
fn fit(mut machine: Machine, constants: &[Constant], timings: &[Timing]) -> Machine {
    let loss = |machine: &Machine| timings.iter().map(|s| s.ratio(machine).ln().abs()).sum::<f64>();
    constants.iter().for_each(|&(_, guess, constant)| *constant(&mut machine) = guess);
    let mut least = loss(&machine);
    for factor in [1.3, 1.1, 1.03, 1.01] {
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for ((.., constant), by) in
                constants.iter().flat_map(|c| [(c, factor), (c, 1.0 / factor)])
            {
                let mut trial = machine;
                *constant(&mut trial) *= by;
                let loss = loss(&trial);
                if loss < least * 0.999 {
                    (machine, least, has_moved) = (trial, loss, true);
                }
            }
        }
    }
    machine
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The rows of the chip called `name`.
fn read(text: &str, name: &str) -> Result<Vec<Row>> {
    let mut reader =
        csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
    let header: Vec<_> = reader.headers()?.iter().map(str::to_lowercase).collect();
    let mut rows = Vec::new();
    for cells in reader.records() {
        let cells = cells?;
        let number = cells.position().map_or(0, csv::Position::line);
        let cell = |column| {
            let index = header.iter().position(|title| title == column);
            let index = index.with_context(|| {
                format!("the header is {header:?}, but must have a column {column}, between commas")
            })?;
            cells.get(index).with_context(|| format!("line {number} has no {column}"))
        };
        let value = |column| match cell(column)?.parse::<f64>() {
            Ok(value) if (1.0..f64::INFINITY).contains(&value) => Ok(value),
            _ => bail!("line {number}: {column} must be a finite number, 1 or more"),
        };
        if cell("target")?.eq_ignore_ascii_case(name) {
            rows.push(Row {
                ranks: value("ranks")? as usize,
                shape: [value("m")?, value("k")?, value("n")?].map(|size| size as usize),
                measured_s: [value("matmul_us")? * 1e-6, value("allgather_us")? * 1e-6],
            });
        }
    }
    Ok(rows)
}

/// Fits the odd rows, and says whether the built-in constants meet their limits on the even ones.
fn calibrate(rows: &[Row], chip: Chip) -> bool {
    let (built_in, mut passes) = (chip(1).machine, true);
    let mut fitted = built_in;
    for (half, (name, limit, constants)) in HALVES.into_iter().enumerate() {
        let timings = |first| -> Vec<_> {
            rows.iter().skip(first).step_by(2).map(|row| Timing::new(row, half, chip)).collect()
        };
        fitted = fit(fitted, constants, &timings(0));
        for (name, _, constant) in constants {
            println!("  {name}: {:.3e}", constant(&mut fitted));
        }
        let held_out = timings(1);
        let [new, old] = [fitted, built_in]
            .map(|machine| median(held_out.iter().map(|s| (s.ratio(&machine) - 1.0).abs())));
        println!(
            "  {name}: median error on {} rows left out {:.1}% (built in {:.1}%, limit {}%)",
            held_out.len(),
            100.0 * new,
            100.0 * old,
            100.0 * limit
        );
        passes &= old <= limit;
    }
    passes
}

fn report_plans(rows: &[Row], chip: Chip) {
    let fused = |row: &Row| {
        let [a, b, out] = operands(row);
        allgather_matmul::problem(a, b, out)
    };
    let overlap = |row: &Row| chip(row.ranks).estimate(&[fused(row)]).overlap();
    let overlaps: Vec<_> = rows.iter().map(overlap).collect();
    println!(
        "  modelled overlap of our plans: median {:.2}, and 0.95 or more on {} of {} rows",
        median(overlaps.iter().copied()),
        overlaps.iter().filter(|&&overlap| overlap >= 0.95).count(),
        rows.len()
    );
    let tuning_ms = |row: &Row| {
        let start = Instant::now();
        chip(row.ranks).profile_for(&fused(row));
        start.elapsed().as_secs_f64() * 1e3
    };
    let times_ms: Vec<_> = rows.iter().map(tuning_ms).collect();
    let longest_ms = times_ms.iter().copied().fold(0.0, f64::max);
    let median_ms = median(times_ms.into_iter());
    println!("  tuning takes this CPU {median_ms:.0} ms, and at most {longest_ms:.0} ms");
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("give the path of a CSV file of timings")?;
    let text = std::fs::read_to_string(&path).with_context(|| path.clone())?;
    let mut verdicts = Vec::new();
    for (name, chip) in CHIPS {
        let rows = read(&text, name)?;
        println!("{name}: {} rows", rows.len());
        if rows.len() >= 2 {
            verdicts.push(calibrate(&rows, chip));
            report_plans(&rows, chip);
        }
    }
    ensure!(!verdicts.is_empty(), "neither a2 nor a3 has two rows");
    ensure!(!verdicts.contains(&false), "the built-in constants miss a limit");
    Ok(())
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_says_why_not() {
    let plain = "target,ranks,m,k,n,matmul_us,allgather_us\na2,8,128,4096,2048,30.5,12\n";
    let read = |text: &str| match read(text, "a2") {
        Ok(rows) => format!(
            "{:?}",
            rows.iter().map(|row| (row.ranks, row.shape, row.measured_s)).collect::<Vec<_>>()
        ),
        Err(error) => error.to_string(),
    };
    assert!(read(plain).starts_with("[(8, [128, 4096, 2048], [3.0"));
    let quoted = plain.replace("a2", "\"a2\"").replace("30.5", "\"30.5\"").replace('\n', "\r\n");
    for same in [quoted, plain.to_uppercase(), format!("\u{feff}{plain}\n")] {
        assert_eq!(read(&same), read(plain));
    }
    assert!(read(&plain.replace(',', ";")).starts_with("the header is [\"target;ranks;"));
    assert!(read(&format!("Timings\n{plain}")).starts_with("the header is [\"timings\"]"));
    assert!(read(&plain.replace("30.5", "inf")).starts_with("line 2: matmul_us must be"));
}

#[test]
fn the_fit_recovers_a_machine_from_its_own_timings() {
    let chip = CHIPS[0].1;
    let truth = Machine { flops_per_s: 9e12, link_bytes_per_s: 11e9, ..Machine::A2 };
    let text = "target,ranks,m,k,n,matmul_us,allgather_us\na2,8,128,4096,4096,1,1\n\
                a3,8,1,1,1,1,1\na2,8,512,8192,2048,1,1\na2,4,256,512,2048,1,1\na2,8,16,64,64,1,1";
    let mut rows = read(text, "a2").unwrap();
    for row in &mut rows {
        row.measured_s = [0, 1].map(|half| Timing::new(row, half, chip).ratio(&truth) * 1e-6);
    }
    let mut fitted = Machine::A2;
    for (half, (.., constants)) in HALVES.into_iter().enumerate() {
        let timings: Vec<_> = rows.iter().map(|row| Timing::new(row, half, chip)).collect();
        fitted = fit(fitted, constants, &timings);
    }
    assert!((fitted.flops_per_s / truth.flops_per_s - 1.0).abs() < 0.1, "{fitted:?}");
    assert!((fitted.link_bytes_per_s / truth.link_bytes_per_s - 1.0).abs() < 0.1, "{fitted:?}");
    assert!(!calibrate(&rows, chip), "the built-in A2 is another machine");
}

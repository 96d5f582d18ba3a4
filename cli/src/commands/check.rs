//! `tunnel check`.

use std::ops::Range;

use clap::Args;
use indicatif::DecimalBytes;
use serde_json::{Value, json};
use tunnel_client::{CheckOptions, v1};
use tunnel_types::bail;

use crate::context::Context;
use crate::exit::CommandResult;
use crate::jobs::create_unrecorded_job;
use crate::output::text::{format_count, format_lines};

/// With more intact row ranges than this, recovery is described instead of listed as commands.
const MAX_RECOVERY_COMMANDS: usize = 20;

#[derive(Args)]
pub(crate) struct Check {
    /// [project.]table[/k=v,k=v]. Defaults to every table in every project
    table: Option<String>,
    /// Also reads every row, and verifies each checksum and statistic
    #[arg(long)]
    read_data: bool,
    /// Checks the files of an earlier version
    #[arg(long, value_name = "N")]
    version: Option<u64>,
}

impl Check {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let console = &context.console;
        let table = self.table.as_deref();
        let target = table.map(|table| context.parse_target(table)).transpose()?;
        let options = CheckOptions {
            version: self.version,
            read_data: self.read_data,
        };
        options.validate(target.as_ref())?;
        let job = create_unrecorded_job(context)?;
        let mut reports = context
            .run_with_client(async |client| {
                Ok(client.check(target.as_ref(), options, &job).await?)
            })
            .await?;
        if reports.is_empty() {
            bail!(
                NotFound,
                "there is no table to check; verify `store` or `endpoint`"
            );
        }
        for problem in reports.iter_mut().flat_map(|report| &mut report.problems) {
            problem.message = console.render_message(&problem.message);
        }

        let problem_count: usize = reports.iter().map(|report| report.problems.len()).sum();
        let result = json!({
            "ok": problem_count == 0,
            "read_data": self.read_data,
            "tables": reports.iter().map(report_to_json).collect::<Value>(),
        });
        console.print_result(&result, || {
            format_lines(reports.iter().flat_map(format_report))
        })?;
        if problem_count > 0 {
            console.reserve_stdout();
            bail!(
                Damaged,
                "found {}",
                format_count(problem_count as u64, "problem")
            );
        }
        if !self.read_data {
            console.print_notice("no row was read; `read_data` also checks the rows");
        }
        Ok(())
    }
}

fn report_to_json(report: &v1::Checked) -> Value {
    json!({
        "table": report.table,
        "location": report.location,
        "version": report.version,
        "files": report.files,
        "rows": report.rows,
        "bytes": report.bytes,
        "problems": report.problems.iter().map(problem_to_json).collect::<Value>(),
    })
}

fn problem_to_json(problem: &v1::Problem) -> Value {
    json!({
        "file": problem.file,
        "message": problem.message,
        "first_row": problem.first_row,
        "rows": problem.rows,
        "partition": problem.partition,
    })
}

fn format_report(report: &v1::Checked) -> Vec<String> {
    let status = match report.problems.len() {
        0 => format!(
            "ok at version {}, with {} in {} ({})",
            report.version,
            format_count(report.rows, "row"),
            format_count(report.files, "file"),
            DecimalBytes(report.bytes)
        ),
        problem_count => format_count(problem_count as u64, "problem"),
    };
    let mut lines = vec![format!("{}: {status}", report.table)];
    for problem in &report.problems {
        lines.push(format!("  {}", problem.message));
        if problem.rows > 0 {
            let partition_suffix = match problem.partition.as_str() {
                "" => String::new(),
                partition => format!(", in the partition {partition}"),
            };
            lines.push(format!(
                "    it held rows {} to {} of version {}{partition_suffix}",
                problem.first_row,
                problem.first_row + problem.rows - 1,
                report.version
            ));
        }
    }
    if report.problems.iter().any(|problem| problem.rows > 0) {
        lines.extend(format_recovery_steps(report));
    }
    lines
}

/// Returns the ranges of rows that no problem affects. Problems are ordered by their first row.
fn find_intact_ranges(report: &v1::Checked) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    let mut next_row = 0;
    for problem in report.problems.iter().filter(|problem| problem.rows > 0) {
        ranges.push(next_row..problem.first_row);
        next_row = problem.first_row + problem.rows;
    }
    ranges.push(next_row..report.rows);
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// Returns the commands that rewrite the table without its lost rows.
fn format_recovery_steps(report: &v1::Checked) -> Vec<String> {
    let ranges = find_intact_ranges(report);
    let table = &report.table;
    let is_partition_report = table.contains('/');
    if ranges.is_empty() || ranges.len() > MAX_RECOVERY_COMMANDS || is_partition_report {
        return vec!["  With no backup, download all other rows with --start and --count, and upload them together with --overwrite=all".into()];
    }
    let mut lines =
        vec!["  With no backup, stop the table's writers and keep the other rows:".to_owned()];
    for Range { start, end } in ranges {
        lines.push(format!(
            "    tunnel download {table} rescued/{start:012}.parquet --version {} --start {start} --count {}",
            report.version,
            end - start
        ));
    }
    lines.push(format!(
        "    tunnel upload rescued/ {table} --overwrite=all"
    ));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intact_ranges_exclude_lost_rows() {
        let problems = [(0, 10), (0, 0), (30, 5), (35, 5)].map(|(first_row, rows)| v1::Problem {
            first_row,
            rows,
            ..v1::Problem::default()
        });
        let report = v1::Checked {
            rows: 50,
            problems: problems.into(),
            ..v1::Checked::default()
        };
        assert_eq!(find_intact_ranges(&report), [10..30, 40..50]);
    }
}

//! The `usage` command.

use clap::Args;
use midwatch_api::quota::{ListQuotas, ProviderQuota};
use midwatch_api::text::truncate_first_line;
use midwatch_api::usage::{GetUsage, Grouping, UsageRow, UsageTotals};
use midwatch_api::{Result, clock};

use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Usage {
    /// What to add up by
    #[arg(long, default_value_t, value_parser = ui::enum_value_parser::<Grouping>())]
    by: Grouping,
    /// How many days to cover, today included
    #[arg(long, value_name = "N", default_value_t = 30)]
    days: u32,
    /// Show only the quotas that agents have reported
    #[arg(long, conflicts_with_all = ["by", "days"])]
    quota: bool,
}

impl Usage {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut connection = Connection::open()?;
        let quotas = connection.call(&ListQuotas {})?;
        if self.quota {
            format.print_list(&quotas, "no agent has reported a quota", render_quotas)?;
            return Ok(Exit::Done);
        }
        let rows = connection.call(&GetUsage { by: self.by, days: Some(self.days) })?;
        format.print_list(&rows, "nothing was spent in that time", |rows| {
            let mut total =
                UsageRow { group: "total".into(), title: None, spent: UsageTotals::default() };
            for row in rows {
                total.spent += row.spent;
            }
            let heading = [&self.by.to_string().to_uppercase(), "TURNS", "TOKENS", "COST"];
            ui::render_table(heading, rows.iter().chain([&total]).map(render_row))
        })?;
        if format == Format::Text && !quotas.is_empty() {
            ui::write_stdout("\n");
            format.print_result(&quotas, |quotas| render_quotas(quotas))?;
        }
        Ok(Exit::Done)
    }
}

fn render_row(UsageRow { group, title, spent: usage }: &UsageRow) -> [String; 4] {
    let title =
        title.as_ref().map_or_default(|title| format!(" {}", truncate_first_line(title, 40)));
    let cost = if usage.cost > 0.0 { format!("{:.2}", usage.cost) } else { "-".into() };
    [format!("{group}{title}"), usage.turns.to_string(), usage.tokens.to_string(), cost]
}

fn render_quotas(reports: &[ProviderQuota]) -> String {
    let rows = reports.iter().flat_map(|report| {
        report.quota.meters.iter().map(|meter| {
            [
                report.provider.clone(),
                format!("{}: {}", meter.pool, meter.name),
                format!("{}%", meter.used_percent),
                meter.resets_at.map_or_else(|| "-".into(), clock::format_local_date_time),
                clock::format_local_date_time(report.reported_at),
            ]
        })
    });
    ui::render_table(["PROVIDER", "QUOTA", "USED", "RESETS", "AS OF"], rows)
}

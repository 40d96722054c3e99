//! The `eval` command.

mod trials;

use clap::Args;
use midwatch_api::ops::{Environment, SessionOptions, TurnOptions};
use midwatch_api::task::BaseComparison;
use midwatch_api::task::ops::NewTask;
use midwatch_api::text::format_count;
use midwatch_api::{Code, Context, Result};
use midwatch_config::{AgentCatalog, Config, Home, find_workspace_root};
use midwatch_eval::{Score, select_cases};
use midwatch_git::Git;

use self::trials::{Evaluator, Limits};
use super::run::{RuleArgs, SessionArgs};
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

/// The default number of turns of one agent, for each commit that it gets.
const TURNS_PER_COMMIT: u32 = 4;

#[derive(Args)]
#[command(
    mut_arg("agent", |agent| agent.help("The agents to compare, separated by commas [default: only the reference agent]")),
    mut_arg("name", |name| name.hide(true)),
    mut_arg("tools", |tools| tools.hide(true)),
)]
pub struct Eval {
    /// How many recent commits with tests become tasks
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000))]
    commits: u16,
    /// The commit whose history is searched
    #[arg(long, value_name = "REVISION", default_value = "HEAD")]
    from: String,
    /// The most turns that each agent may use in all [default: 4 for each commit]
    #[arg(long, value_name = "N")]
    max_turns: Option<u32>,
    /// The most US dollars that each agent may spend in all
    #[arg(long, value_name = "USD")]
    max_cost: Option<f64>,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    rules: RuleArgs,
}

impl Eval {
    pub fn run(self, format: Format) -> Result<Exit> {
        let (home, directory) = (Home::locate()?, paths::get_current_directory()?);
        midwatch_auth::require_operator(&home, "evaluate agents")?;
        let (options, mut rules) =
            (SessionOptions::try_from(self.session)?, TurnOptions::from(self.rules));
        let (config, workspace, environment) =
            (Config::load(&home)?, find_workspace_root(&directory), Environment::from_process());
        let default_check = config.get_workspace_settings(&workspace).verify;
        rules.verify = rules.verify.or(default_check).filter(|_| !rules.no_verify);
        if rules.verify.is_none() {
            let error = Code::Usage.with_message("there is no check to run the tests with");
            return Err(error.hint("Pass --verify CMD, or set one with `midwatch init`."));
        } else if self.max_cost.is_some_and(|cost| !(0.0..).contains(&cost)) {
            return Err(Code::Usage.with_message("--max-cost must be an amount of at least 0"));
        }

        let agents = options.agent.iter().flat_map(|names| names.split(','));
        let agents: Vec<_> = agents.map(|name| name.trim().to_owned()).collect();
        let catalog = AgentCatalog {
            home: &home,
            config: &config,
            workspace: &workspace,
            environment: &environment,
        };
        agents.iter().try_for_each(|agent| catalog.find_agent(agent).map(drop))?;

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("start a runtime")?;
        let git = Git::new(&directory, environment.into());
        let cases = runtime.block_on(select_cases(&git, &self.from, self.commits.into()))?;
        if cases.is_empty() {
            return Err(Code::Usage.with_message(format!(
                "no recent commit of {} changes both tests and other files",
                self.from
            )));
        }

        let template = NewTask { options, rules, max_attempts: Some(1), ..NewTask::default() };
        let evaluator = Evaluator::new(runtime, home, git, template)?;

        let mut scores = vec![evaluator.evaluate_reference(&cases)?];
        let gradable: Vec<_> = cases
            .iter()
            .zip(&scores[0].trials)
            .filter(|(_, trial)| trial.has_failing_tests())
            .collect();
        let default_turns =
            TURNS_PER_COMMIT.saturating_mul(gradable.len().try_into().unwrap_or(u32::MAX));
        let limits = Limits { turns: self.max_turns.unwrap_or(default_turns), cost: self.max_cost };

        let agent_scores: Vec<_> = agents
            .iter()
            .map(|agent| evaluator.evaluate_agent(agent, &gradable, limits))
            .collect::<Result<_>>()?;
        scores.extend(agent_scores);

        format.print_result(&scores, |scores| render_scores(scores))?;
        Ok(if evaluator.is_interrupted() { Exit::Killed } else { Exit::Done })
    }
}

/// `scores` starts with that of the reference agent.
fn render_scores(scores: &[Score]) -> String {
    let rows = scores.iter().map(|score| {
        let [tasks, solved, accepted, wrongly_accepted] =
            [score.trials.len(), score.solved, score.accepted, score.wrongly_accepted]
                .map(|count| count.to_string());
        [
            score.agent.clone(),
            tasks,
            solved,
            accepted,
            wrongly_accepted,
            score.spent.to_string(),
            format!("{:.0} s", score.seconds),
        ]
    });
    let heading = ["AGENT", "TASKS", "SOLVED", "ACCEPTED", "WRONGLY ACCEPTED", "COST", "TIME"];
    let stop_reasons = scores.iter().filter_map(|score| {
        Some(ui::escape_single_line(&format!(
            "{} stopped early: {}",
            score.agent,
            score.stop_reason.as_ref()?
        )))
    });
    let notes: Vec<_> =
        scores.first().map(describe_reference).into_iter().chain(stop_reasons).collect();
    format!("{}\n\n{}", ui::render_table(heading, rows), notes.join("\n"))
}

fn describe_reference(Score { trials, solved, .. }: &Score) -> String {
    let gradable: Vec<_> = trials.iter().filter(|trial| trial.has_failing_tests()).collect();
    let fixed_count =
        gradable.iter().filter(|trial| trial.proof == Some(BaseComparison::Fixed)).count();
    let flagged_count = trials.iter().filter(|trial| !trial.evidence.findings.is_empty()).count();
    format!(
        "The check passes on {solved} of {}, {flagged_count} of them with findings. The tests of {} fail on \
         the parent, and {fixed_count} of those are `fixed`.",
        format_count(trials.len(), "real commit"),
        gradable.len(),
    )
}

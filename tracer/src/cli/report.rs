//! The options of the commands that read traces. A recording takes some of them too.

use std::{fs, io::Read as _, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use memscope_analysis::{Analysis, Filter, Moment, Options, Report, Rules};

/// The exit status when `--fail-on` finds something.
const FOUND: u8 = 3;

const MAX_RULES_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Gate {
    Leaks,
    Oom,
}

/// How to understand stacks.
#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Analysis")]
pub struct MeaningOptions {
    /// Count each call of the Python function with this name as a step
    #[arg(long, value_name = "NAME")]
    pub step_function: Option<String>,
    /// Name only lines under this path, where a stack has one; may be repeated
    #[arg(long, value_name = "PATH")]
    pub user_code: Vec<PathBuf>,
    /// A TOML file of rules that label memory, ahead of the built-in ones; may be repeated
    #[arg(long, value_name = "FILE")]
    pub rules: Vec<PathBuf>,
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Analysis")]
pub struct AnalysisOptions {
    /// What to report: leaks, oom, peak, decompose, fragmentation [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = analysis)]
    pub analysis: Vec<Analysis>,
    /// Exit with status 3 if one of these is found
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub fail_on: Vec<Gate>,
    /// The size of each device, such as 64G, if the job never asks for it while traced
    #[arg(long, value_name = "SIZE", value_parser = device_memory)]
    pub device_memory: Option<u64>,
    #[command(flatten)]
    pub meaning: MeaningOptions,
}

#[derive(Debug, Args)]
pub struct OutputOptions {
    #[arg(long, default_value = "text")]
    pub format: Format,
    /// Write to this new file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Only these processes
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Only these devices, as the host numbers them; `cpu` is pinned host memory
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = device)]
    pub device: Vec<Device>,
}

/// `None` is the host.
#[derive(Clone, Copy, Debug)]
pub struct Device(Option<u32>);

#[derive(Debug, Args)]
pub struct ReportOptions {
    /// The directory that a recording wrote
    pub trace: PathBuf,
    #[command(flatten)]
    pub output: OutputOptions,
    /// Only from this long after the recording began, such as 90s; older blocks still count as live
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub from: Option<Duration>,
    /// Only up to this long after it began
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub to: Option<Duration>,
    /// With --format json, also list every live block with its owner
    #[arg(long)]
    pub blocks: bool,
    #[command(flatten)]
    pub analysis: AnalysisOptions,
}

#[derive(Debug, Args)]
pub struct DiffOptions {
    /// The earlier trace, or the only one
    pub trace: PathBuf,
    /// The later trace
    #[arg(required_unless_present = "between")]
    pub later: Option<PathBuf>,
    /// Two steps such as 10,20, or two times since the recording began such as 30s,5m
    #[arg(long, value_name = "A,B", conflicts_with = "later", value_parser = moments)]
    pub between: Option<[Moment; 2]>,
    #[command(flatten)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub meaning: MeaningOptions,
}

impl MeaningOptions {
    pub fn options(&self) -> Result<Options> {
        let mut rules = Rules::default();
        for path in &self.rules {
            let (name, mut text) = (path.display(), String::new());
            fs::File::open(path)
                .and_then(|file| file.take(MAX_RULES_BYTES + 1).read_to_string(&mut text))
                .map_err(|error| anyhow!("cannot read the rules in {name}: {error}; give --rules a TOML file"))?;
            anyhow::ensure!(text.len() as u64 <= MAX_RULES_BYTES, "{name} is over 1 MiB; give --rules a file of rules");
            rules.add(&text).map_err(|error| anyhow!("{name}, {error}; correct it, or leave out --rules"))?;
        }
        rules.add(memscope_allocators::RULES)?;
        // Python names a script by the path that it was started with, which may be relative.
        let absolute = self.user_code.iter().filter_map(|path| std::path::absolute(path).ok());
        let user_code = self.user_code.iter().cloned().chain(absolute).collect();
        Ok(Options { rules, user_code, step_function: self.step_function.clone(), ..Options::default() })
    }
}

impl AnalysisOptions {
    pub fn options(&self) -> Result<Options> {
        let gates = self.fail_on.iter().map(|gate| if *gate == Gate::Leaks { Analysis::Leaks } else { Analysis::Oom });
        // An empty list is all of them already.
        let analyses = self.analysis.iter().copied().chain(gates.filter(|_| !self.analysis.is_empty())).collect();
        Ok(Options { analyses, device_memory: self.device_memory, ..self.meaning.options()? })
    }

    pub fn exit_code(&self, report: &Report) -> ExitCode {
        let is_found = |gate: &Gate| if *gate == Gate::Leaks { report.has_leaks() } else { report.has_ooms() };
        if self.fail_on.iter().any(is_found) { FOUND.into() } else { ExitCode::SUCCESS }
    }
}

impl OutputOptions {
    pub fn filter(&self) -> Filter {
        Filter {
            pids: self.pid.clone(),
            devices: self.device.iter().map(|device| device.0).collect(),
            ..Filter::default()
        }
    }
}

fn analysis(text: &str) -> Result<Analysis, String> {
    let found = Analysis::ALL.into_iter().find(|(_, name)| *name == text).map(|(analysis, _)| analysis);
    found.ok_or_else(|| format!("use any of {}", Analysis::ALL.map(|(_, name)| name).join(", ")))
}

fn device_memory(text: &str) -> Result<u64, &'static str> {
    super::bytes(text).filter(|&bytes| bytes >= 1 << 20).ok_or("use a size such as 64G")
}

fn device(text: &str) -> Result<Device, &'static str> {
    if text == "cpu" {
        Ok(Device(None))
    } else {
        text.parse().map(|number| Device(Some(number))).or(Err("use a number, or cpu"))
    }
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .strip_suffix('s')
        .unwrap_or(text)
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("use a time such as 1.5s, 5m or 2h")
}

fn moments(text: &str) -> Result<[Moment; 2], &'static str> {
    const ADVICE: &str = "use two steps such as 10,20, or two times such as 30s,5m";
    let moment = |text: &str| text.parse().map(Moment::Step).or_else(|_| time(text).map(Moment::Time)).or(Err(ADVICE));
    let (first, second) = text.split_once(',').ok_or(ADVICE)?;
    Ok([moment(first)?, moment(second)?])
}

//! The table that says what a stack's memory is for. `docs/rules.md` describes its files.

use memscope_ledger::Text;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Labels that the analyses give by themselves.
const RESERVED: [&str; 3] = ["before_attach", "cached", "asleep"];

/// What a job is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Making or loading the model.
    Load,
    /// A server's trial run, by which it sizes its cache.
    Profile,
    /// Compiling, capturing graphs and other trial runs.
    Warmup,
    /// A forward pass.
    Forward,
    /// A backward pass.
    Backward,
    /// An optimizer's step.
    Optimizer,
    /// Answering requests.
    Serve,
}

impl Phase {
    pub(crate) fn is_start_up(self) -> bool {
        matches!(self, Self::Load | Self::Profile | Self::Warmup)
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Load => "while loading",
            Self::Profile => "in the profile run",
            Self::Warmup => "while warming up",
            Self::Forward => "in the forward pass",
            Self::Backward => "in the backward pass",
            Self::Optimizer => "in the optimizer",
            Self::Serve => "while serving",
        }
    }
}

/// Why a file of rules was refused.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct RulesError {
    /// Counting from 1.
    pub line: usize,
    /// What is wrong there.
    pub message: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a pattern in quotes, or a list of them")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "OneOrMany")]
struct Patterns(Vec<WildMatch>);

impl TryFrom<OneOrMany> for Patterns {
    type Error = &'static str;

    fn try_from(written: OneOrMany) -> Result<Self, Self::Error> {
        let list = match written {
            OneOrMany::One(pattern) => vec![pattern],
            OneOrMany::Many(list) => list,
        };
        if list.is_empty() || list.iter().any(String::is_empty) {
            return Err("an empty pattern or list matches nothing");
        }
        Ok(Self(list.iter().map(|pattern| WildMatch::new(pattern)).collect()))
    }
}

fn allows(patterns: &Option<Patterns>, text: Option<&str>) -> bool {
    patterns.as_ref().is_none_or(|Patterns(list)| text.is_some_and(|text| list.iter().any(|one| one.matches(text))))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Label(Text);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || !name.chars().all(|character| character.is_alphanumeric() || character == '_') {
            return Err("an owner is one word of letters, digits and `_`".into());
        }
        if RESERVED.contains(&name.as_str()) {
            return Err(format!("`{name}` is reserved"));
        }
        Ok(Self(name.into()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    function: Option<Patterns>,
    file: Option<Patterns>,
    api: Option<Patterns>,
    module: Option<Patterns>,
    through: Option<Patterns>,
    #[serde(default)]
    start_up: bool,
    owner: Option<Label>,
    kept: Option<Label>,
    phase: Option<Phase>,
}

impl Rule {
    fn needs_frame(&self) -> bool {
        self.function.is_some() || self.file.is_some()
    }

    fn fault(&self) -> Option<&'static str> {
        let needs_block = self.api.is_some() || self.module.is_some();
        if !self.needs_frame() && !needs_block {
            Some("a rule needs one of `function`, `file`, `api` and `module`")
        } else if self.owner.is_none() && (self.phase.is_none() || self.kept.is_some()) {
            Some("a rule needs an `owner`, unless it only gives a `phase`")
        } else if self.phase.is_some() && (needs_block || self.start_up) {
            Some("a `phase` goes by `function` and `file` alone")
        } else if self.through.is_some() && !self.needs_frame() {
            Some("`through` needs a `function` or a `file`")
        } else {
            None
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    pool_libraries: Vec<String>,
    out_of_memory_codes: Vec<u32>,
    step_functions: Vec<String>,
    rule: Vec<toml::Spanned<Rule>>,
}

/// Rules, in order of precedence.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub(crate) pool_libraries: Vec<String>,
    pub(crate) out_of_memory_codes: Vec<u32>,
    pub(crate) step_functions: Vec<String>,
    rules: Vec<Rule>,
}

impl Rules {
    /// Adds a file's rules, which yield to those added before.
    pub fn add(&mut self, text: &str) -> Result<(), RulesError> {
        let refuse = |offset: usize, message: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            RulesError { line, message: message.into() }
        };
        let file: File =
            toml::from_str(text).map_err(|error| refuse(error.span().map_or(0, |span| span.start), error.message()))?;
        if let Some(error) = file.rule.iter().find_map(|rule| Some(refuse(rule.span().start, rule.get_ref().fault()?)))
        {
            return Err(error);
        }
        self.pool_libraries.extend(file.pool_libraries);
        self.out_of_memory_codes.extend(file.out_of_memory_codes);
        self.step_functions.extend(file.step_functions);
        self.rules.extend(file.rule.into_iter().map(toml::Spanned::into_inner));
        Ok(())
    }

    /// The numbers of the rules that a frame satisfies.
    pub(crate) fn satisfied_by(&self, function: Option<&str>, file: Option<&str>) -> Vec<usize> {
        let matches = |rule: &Rule| rule.needs_frame() && allows(&rule.function, function) && allows(&rule.file, file);
        self.rules.iter().enumerate().filter(|(_, rule)| matches(rule)).map(|(number, _)| number).collect()
    }

    /// Whether a rule still holds when its frame has called the user's `function`.
    pub(crate) fn holds_through(&self, number: usize, function: Option<&str>) -> bool {
        allows(&self.rules[number].through, function)
    }

    /// `satisfied` is what a stack's frames satisfy, in order.
    pub(crate) fn phase(&self, satisfied: &[usize]) -> Option<Phase> {
        satisfied.iter().find_map(|&number| self.rules[number].phase)
    }

    /// A block's owner, and its owner if such blocks outlive the phase that makes them.
    pub(crate) fn owners(
        &self,
        satisfied: &[usize],
        [api, module]: [Option<&str>; 2],
        is_start_up: bool,
    ) -> Option<[Text; 2]> {
        self.rules.iter().enumerate().find_map(|(number, rule)| {
            let has_frame = !rule.needs_frame() || satisfied.contains(&number);
            let owner = rule
                .owner
                .as_ref()
                .filter(|_| has_frame && allows(&rule.api, api) && (is_start_up || !rule.start_up))?;
            allows(&rule.module, module).then(|| [owner.0.clone(), rule.kept.as_ref().unwrap_or(owner).0.clone()])
        })
    }
}

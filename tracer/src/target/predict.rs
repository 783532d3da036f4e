//! Finding the libraries that a command or process will load, so that they are probed before it does. The target is
//! never held up, so a library that is not foreseen is probed a moment after it is mapped.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    io::Read as _,
    path::{Path, PathBuf},
};

use memscope_allocators::{PACKAGE_DIRECTORIES, cann, is_usual_library};
use memscope_symbols::{ElfFile, python::Version};

use super::Root;
use crate::host::process::{self, Environment};

const SYSTEM_DIRECTORIES: [&str; 3] = ["/usr/local/lib", "/usr/lib64", "/usr/lib"];
const MAX_WORDS: usize = 512;
const MAX_SCRIPT_BYTES: u64 = 32 << 10;

/// A command, and where it runs.
pub struct Setting {
    pub root: Root,
    pub directory: PathBuf,
    pub environment: Environment,
    pub command: String,
}

#[derive(Default)]
pub struct Prediction {
    /// Files that may have something to probe.
    pub files: Vec<PathBuf>,
    /// The interpreter that it is likely to run.
    pub python: Option<&'static Version>,
}

impl Setting {
    pub fn of(pid: u32, root: Root) -> Self {
        let link = |name| root.read_link(&format!("/proc/{pid}/{name}")).unwrap_or_default();
        let command = format!("{} {}", process::command_line(pid).unwrap_or_default(), link("exe").display());
        let directory = link("cwd");
        Self { root, directory, environment: process::environment(pid).unwrap_or_default(), command }
    }

    fn list(&self, variable: &str) -> Vec<PathBuf> {
        let list = self.environment.get(OsStr::new(variable));
        list.into_iter().flat_map(env::split_paths).map(|path| self.directory.join(path)).collect()
    }

    /// Where a shell would find `program`.
    pub fn find_program(&self, program: &Path) -> Option<PathBuf> {
        let is_path = program.as_os_str().as_encoded_bytes().contains(&b'/');
        let directories = match self.list("PATH") {
            _ if is_path => vec![self.directory.clone()],
            none if none.is_empty() => vec!["/bin".into(), "/usr/bin".into()],
            directories => directories,
        };
        directories.iter().map(|directory| directory.join(program)).find(|path| self.root.open(path).is_some())
    }

    /// The part of a script that may name other programs: all of a shell script, and otherwise its `#!` line.
    fn script_text(&self, path: &Path) -> Option<String> {
        let mut start = Vec::new();
        self.root.open(path)?.take(MAX_SCRIPT_BYTES).read_to_end(&mut start).ok()?;
        let text = String::from_utf8_lossy(&start);
        let interpreter = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
        let is_shell = name_of(path).ends_with(".sh") || interpreter.is_some_and(|line| line.contains("sh"));
        if is_shell { Some(text.as_ref()) } else { interpreter }.map(str::to_owned)
    }

    /// Every word that may name something: inside `bash -c '…'`, `env NAME=a:b` and the scripts named too.
    fn words(&self) -> Vec<PathBuf> {
        let split = |text: &str| -> Vec<PathBuf> {
            let words = text.split(|c: char| c.is_whitespace() || "=:;&|()'\"!#".contains(c));
            words.filter(|word| !word.is_empty()).map(PathBuf::from).collect()
        };
        let mut words = split(&self.command);
        words.truncate(MAX_WORDS);
        let scripts = words.iter().map(|word| self.find_program(word).unwrap_or_else(|| self.directory.join(word)));
        let in_scripts: Vec<PathBuf> =
            scripts.filter_map(|path| self.script_text(&path)).flat_map(|text| split(&text)).collect();
        let mut seen = BTreeSet::new();
        words.into_iter().chain(in_scripts).filter(|word| seen.insert(word.clone())).take(MAX_WORDS).collect()
    }

    /// The programs that `words` name, and the Python that a script would get.
    fn programs(&self, words: &[PathBuf]) -> Vec<PathBuf> {
        let mut programs: Vec<PathBuf> = words.iter().filter_map(|word| self.find_program(word)).collect();
        programs.extend(["python", "python3"].iter().filter_map(|name| self.find_program(name.as_ref())));
        // A virtual environment's `python` is a link, and both ends have packages.
        programs
            .into_iter()
            .flat_map(|program| [Some(program.clone()), self.root.real_path(&program)])
            .flatten()
            .collect()
    }

    fn library_directories(&self, words: &[PathBuf], programs: &[PathBuf]) -> Vec<PathBuf> {
        let named = words.iter().filter(|word| word.as_os_str().as_encoded_bytes().contains(&b'/'));
        let mut directories: Vec<PathBuf> = named.map(|word| self.directory.join(word)).collect();
        directories.extend(self.list("LD_LIBRARY_PATH"));
        for program in programs {
            let origin = program.parent().unwrap_or(program).to_string_lossy();
            let paths = self.root.open(program).and_then(|file| ElfFile::open(file).ok()).map(|elf| elf.run_paths());
            let expand = |path: &String| path.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
            directories.extend(paths.iter().flatten().map(|path| self.directory.join(expand(path))));
            // A library that is named in the command brings those beside it.
            directories.extend(program.parent().filter(|_| is_library(program)).map(Path::to_owned));
        }
        directories.extend(self.list(cann::HOME_VARIABLE).iter().map(|home| home.join("lib64")));
        directories.extend(cann::USUAL_DIRECTORIES.iter().chain(&SYSTEM_DIRECTORIES).map(PathBuf::from));
        directories
    }

    /// The library directories of the first Python installation that has torch_npu.
    fn package_directories(&self, programs: &[PathBuf]) -> Vec<PathBuf> {
        // `torchrun` and `pytest` are beside their Python. So is `bash`, which says nothing about the job.
        let is_telling = |program: &&PathBuf| {
            name_of(program).starts_with("python") || !(program.starts_with("/usr/bin") || program.starts_with("/bin"))
        };
        let mut seen = BTreeSet::new();
        let prefixes = programs.iter().filter(is_telling).filter_map(|program| program.parent()?.parent());
        let prefixes = prefixes.filter(|prefix| seen.insert(*prefix)).map(Path::to_owned);
        let prefixes = prefixes.chain(self.list("HOME").into_iter().map(|home| home.join(".local")));
        let versions =
            prefixes.flat_map(|prefix| ["lib", "lib64", "local/lib"].map(|lib| self.root.list(&prefix.join(lib))));
        let versions = versions.flatten().filter(|directory| name_of(directory).starts_with("python3"));
        let installed = versions.flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)));
        let mut packages = self.list("PYTHONPATH").into_iter().chain(installed);
        let found = packages.find(|packages| !self.root.list(&packages.join(PACKAGE_DIRECTORIES[0])).is_empty());
        found.into_iter().flat_map(|packages| PACKAGE_DIRECTORIES.map(|directory| packages.join(directory))).collect()
    }

    pub fn predict(&self) -> Prediction {
        let words = self.words();
        let programs = self.programs(&words);
        let mut directories = self.library_directories(&words, &programs);
        directories.extend(self.package_directories(&programs));
        // Like the loader, take the first of each name.
        let mut names = BTreeSet::new();
        let mut files: Vec<PathBuf> = directories.iter().flat_map(|directory| self.root.list(directory)).collect();
        files.retain(|file| is_library(file) && names.insert(name_of(file).to_owned()));
        let minor = |program: &PathBuf| name_of(program).strip_prefix("python3.")?.parse().ok();
        let python = programs.iter().find_map(minor).and_then(Version::of);
        // A program may have the API linked into it.
        files.extend(programs);
        Prediction { files, python }
    }
}

/// The files that `--library` means by `path`.
pub fn named_files(root: &Root, path: &Path) -> Vec<PathBuf> {
    let in_directory = root.list(path).into_iter().filter(|file| name_of(file).contains(".so"));
    root.open(path).map(|_| path.to_owned()).into_iter().chain(in_directory).collect()
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// Whether this has the name of a library that usually has something to probe.
pub fn is_library(path: &Path) -> bool {
    is_usual_library(name_of(path))
}

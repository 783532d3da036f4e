//! Choosing the one line of a stack that a user should look at.

use std::path::{Path, PathBuf};

use memscope_ledger::{Frame, Language, Text};
use serde::Serialize;

/// Packages that allocate only on their callers' behalf.
const FRAMEWORKS: [&str; 4] = ["torch", "torch_npu", "mindspore", "tensorflow"];

/// A place in the user's code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Location {
    /// The source file; for native code without line information, the library.
    pub file: Option<Text>,
    /// The line.
    pub line: Option<u32>,
    /// The function.
    pub function: Option<Text>,
    /// The autograd node, if the line is a call of `backward()`.
    pub node: Option<Text>,
}

impl Location {
    /// The innermost frame under one of the paths in `user_code`; failing that the innermost Python frame outside the
    /// standard library and the tensor framework; then the innermost Python frame; then the native code that called
    /// the probed library.
    pub fn of(stack: &[Frame], user_code: &[PathBuf]) -> Self {
        let is_named = |frame: &&Frame| {
            frame.file.as_deref().is_some_and(|file| user_code.iter().any(|path| Path::new(file).starts_with(path)))
        };
        let mut python = stack.iter().filter(|frame| frame.lang == Language::Python);
        // A frame that could not be read may be the one, and its caller must not take the blame.
        let is_users = |frame: &&Frame| frame.file.as_deref().is_none_or(|file| !is_library_file(file));
        let frame = stack.iter().find(is_named).or_else(|| python.clone().find(is_users)).or_else(|| python.next());
        let frame = frame.or_else(|| native_caller(stack));
        frame.map_or_else(Self::default, |frame| Self { node: frame.node.clone(), ..Self::at(frame) })
    }

    pub(crate) fn at(frame: &Frame) -> Self {
        let file = frame.file.clone().or_else(|| frame.object.clone());
        Self { file, line: frame.line, function: frame.function.clone(), node: None }
    }
}

fn native_caller(stack: &[Frame]) -> Option<&Frame> {
    let probed = stack.first()?;
    // A program that has the API linked into it is its own caller.
    let is_linked_in = !probed.object.as_deref().is_some_and(|object| object.contains(".so"));
    let is_caller =
        |frame: &&Frame| if is_linked_in { frame.offset != probed.offset } else { frame.object != probed.object };
    stack.iter().find(is_caller).or(stack.last())
}

pub(crate) fn is_library_file(file: &str) -> bool {
    // A pip-installed package is user code unless it is a framework: its leaks are fixed in it.
    if let Some((_, package)) = file.rsplit_once("/site-packages/").or_else(|| file.rsplit_once("/dist-packages/")) {
        return package.split('/').next().is_some_and(|name| FRAMEWORKS.contains(&name));
    }
    let directories: Vec<&str> = file.split('/').collect();
    let is_standard =
        directories.windows(3).any(|path| matches!(path[0], "lib" | "lib64") && path[1].starts_with("python3."));
    // As in a source checkout or `pip install --target`. The second part keeps a user's own `torch/` folder theirs.
    let is_framework = directories.windows(2).any(|path| match path[0] {
        "torch" => path[1].starts_with('_') || TORCH_PARTS.contains(&path[1]),
        "torch_npu" => path[1].starts_with('_') || ["npu", "utils", "optim", "contrib"].contains(&path[1]),
        _ => false,
    });
    is_standard || is_framework || file.starts_with("<frozen ")
}

const TORCH_PARTS: [&str; 9] =
    ["amp", "autograd", "distributed", "functional.py", "fx", "nn", "optim", "storage.py", "utils"];

#[cfg(test)]
mod tests {
    use super::*;

    fn of(stack: &[Frame]) -> Location {
        Location::of(stack, &[])
    }

    fn python(file: &str) -> Frame {
        Frame { lang: Language::Python, file: Some(file.into()), ..Frame::default() }
    }

    fn native(object: &str, offset: u64) -> Frame {
        Frame { object: Some(object.into()), offset: Some(offset), line: Some(offset as u32), ..Frame::default() }
    }

    #[test]
    fn the_users_frame_is_the_innermost_outside_library_code() {
        for (file, is_users) in [
            ("/opt/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", false),
            ("/usr/lib/python3/dist-packages/torch_npu/npu/memory.py", false),
            ("/src/pytorch/torch/optim/adam.py", false),
            ("/usr/lib64/python3.9/contextlib.py", false),
            ("<frozen importlib._bootstrap>", false),
            ("/opt/env/lib/python3.11/site-packages/vllm/worker.py", true),
            ("/opt/env/lib/python3.11/site-packages/torchvision/models/resnet.py", true),
            ("/home/li/torch/train.py", true),
            ("<string>", true),
        ] {
            let found = of(&[native("libascendcl.so", 1), python(file), python("main.py")]);
            assert_eq!(found.file.as_deref(), Some(if is_users { file } else { "main.py" }));
        }
    }

    #[test]
    fn user_code_is_matched_by_whole_directories() {
        let stack = [python("/srv/app2/a.py"), python("/srv/app/b.py"), python("/srv/c.py")];
        let file = |path: &str| Location::of(&stack, &[path.into()]).file;
        assert_eq!((file("/srv/app"), file("/none")), (stack[1].file.clone(), stack[0].file.clone()));
    }

    #[test]
    fn falls_back_to_any_python_frame_and_then_the_native_caller() {
        let library = "/usr/lib/python3.11/runpy.py";
        assert_eq!(of(&[native("a.so", 1), python(library)]).file.as_deref(), Some(library));
        assert_eq!(of(&[native("a.so", 1), native("a.so", 2), native("job", 3)]).line, Some(3));
        assert_eq!(of(&[native("job", 1), native("job", 2), native("libc.so.6", 3)]).line, Some(2));
        assert_eq!(of(&[Frame { file: None, ..python("") }, python("main.py")]).file, None);
        assert_eq!(of(&[]), Location::default());
    }
}

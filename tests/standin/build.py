"""Build the stand-in CANN into a directory that LD_LIBRARY_PATH can name.

The libraries read these settings from the environment at first use:

  STANDIN_CAPACITY           bytes on each device (8 GiB)
  STANDIN_DEVICES            number of devices (8)
  ASCEND_RT_VISIBLE_DEVICES  the devices that the runtime numbers from 0, as in CANN
  STANDIN_NO_HUGE_PAGES=1    halMemAlloc has no huge pages, so the runtime retries with normal ones
  STANDIN_LAZY_BUFFER=1      the first rtMalloc also allocates 4096 bytes for the runtime itself
"""

from __future__ import annotations

import argparse
import re
import shlex
import struct
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PREFIXES = {"acl": "acl", "runtime": "rt", "driver": "hal"}
# Name to parameter list, for every entry point.
API = dict(re.findall(r"^CANN_API int (\w+)\(([^)]*)\);", (HERE / "cann.h").read_text(), re.MULTILINE))

# torch_npu looks these up by name. The compiler builds some of the names from immediates, where no search finds them.
LOOKED_UP = """
    aclrtCtxSetSysParamOpt aclrtDestroyStreamForce aclrtPeekAtLastError aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut
    aclrtSetOpWaitTimeout aclrtSetStreamFailureMode aclrtSetSysParamOpt aclrtSynchronizeDevice
    aclrtSynchronizeDeviceWithTimeout aclrtSynchronizeStreamWithTimeout
"""


@dataclass
class Builder:
    """Compiles libraries into one directory, each able to find the others there."""

    out: Path
    compiler: list[str]
    flags: list[str]

    def library(
        self,
        name: str,
        sources: Iterable[str] = (),
        generated: str = "",
        needs: Iterable[str] = (),
        renames: dict[str, str] | None = None,
    ) -> None:
        command = [*self.compiler, "-O2", "-g", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
        command += [f"-I{HERE}", *(f"-D{old}={new}" for old, new in (renames or {}).items()), *self.flags]
        command += [*(str(HERE / source) for source in sources), "-x", "c", "-", "-o", str(self.out / f"lib{name}.so")]
        command += [f"-Wl,-soname,lib{name}.so,-Bsymbolic,--build-id,--no-as-needed,-rpath,$ORIGIN", f"-L{self.out}"]
        command += [f"-l{needed}" for needed in needs]
        subprocess.run(command, input=generated, text=True, check=True)


def imports(elf: bytes) -> set[str]:
    """The undefined dynamic symbols of a little-endian ELF64 file of any architecture."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    stride, count = struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + index * stride) for index in range(count)]
    dynsym = 11
    _, offset, size, link = next(section for section in sections if section[0] == dynsym)
    strings = sections[link][1]
    symbols = struct.iter_unpack("<I2xH16x", elf[offset : offset + size])
    starts = [strings + name for name, section in symbols if section == 0]
    return {elf[start : elf.index(b"\0", start)].decode() for start in starts}


def stubs(names: Iterable[str]) -> str:
    return "".join(
        f'__attribute__((visibility("default"))) long {name}(void) {{ return 0; }}\n' for name in sorted(names)
    )


def torch_stubs(package: Path) -> dict[str, str]:
    """C source, by library, for whatever this torch_npu binds or looks up and the stand-in does not define."""
    main = (package / "lib/libtorch_npu.so").read_bytes()
    wanted = imports(main) | set(LOOKED_UP.split())
    for other in [*package.glob("_C*.so"), *package.glob("lib/libtensorpipe.so")]:
        wanted |= imports(other.read_bytes())
    sources = "".join(source.read_text() for source in HERE.glob("torch/*.c"))
    defined = set(re.findall(r"^CANN_API [^(]*?(\w+)\(", sources, re.MULTILINE))
    wanted -= defined | API.keys()

    def matching(pattern: str) -> str:
        return stubs(name for name in wanted if re.match(pattern, name))

    # Callers zero the workspace size first, so an operator's stub need not know its own signature.
    names = {name.decode() for name in re.findall(rb"aclnn[A-Z]\w*", main)}
    operators = {re.sub(r"GetWorkspaceSize$", "", name) for name in names}
    return {
        "acl": matching(r"acl(?!nn)|Msprof"),
        "runtime": matching(r"rts?[A-Z]"),
        "hccl": matching(r"Hccl"),
        "opapi": stubs((operators | {f"{name}GetWorkspaceSize" for name in operators}) - defined),
    }


def forwarders(names: Iterable[str]) -> str:
    """C source in which each entry point is one jump to its Impl form."""
    source = '#include "cann.h"\n'
    for name in names:
        arguments = ", ".join(re.findall(r"(\w+)(?:,|$)", API[name]))
        source += f"int {name}Impl({API[name]});\nint {name}({API[name]}) {{ return {name}Impl({arguments}); }}\n"
    return source


def build(builder: Builder, layout: str, hidden_layers: list[str], torch_npu: Path | None) -> None:
    prefixes = tuple(PREFIXES[layer] for layer in hidden_layers)
    hidden = {name: f"hidden_{index}" for index, name in enumerate(API) if name.startswith(prefixes)}
    extra = torch_stubs(torch_npu) if torch_npu else {}
    acl_sources, acl_stubs = (["torch/acl.c"], extra["acl"]) if torch_npu else ([], "")

    builder.library("ascend_hal", ["driver.c"], renames=hidden)
    builder.library("runtime", ["runtime.c"], extra.get("runtime", ""), ["ascend_hal"], hidden)
    if layout == "classic":
        builder.library("ascendcl", ["acl.c", "dvpp.c", *acl_sources], acl_stubs, ["runtime"], hidden)
    else:
        forwarded = [name for name in API if name.startswith("aclrt")]
        impl = {name: f"{hidden.get(name, name)}Impl" for name in forwarded}
        builder.library("acl_rt_impl", ["acl.c"], needs=["runtime"], renames={**hidden, **impl})
        renames = {**hidden, **{f"{name}Impl": impl[name] for name in forwarded if name in hidden}}
        builder.library("acl_rt", acl_sources, forwarders(forwarded) + acl_stubs, ["acl_rt_impl", "runtime"], renames)
        builder.library("acl_dvpp", ["dvpp.c"], needs=["runtime"], renames=hidden)
        builder.library("ascendcl", needs=["acl_rt", "acl_rt_impl", "acl_dvpp"])

    if torch_npu:
        builder.library("acl_op_compiler", ["torch/op_compiler.c"], needs=["ascendcl"])
        builder.library("opapi", ["torch/opapi.c"], extra["opapi"])
        builder.library("ms_tools_ext", ["mstx.c"])
        builder.library("hccl", generated=extra["hccl"])
        for empty in ["ge_runner", "graph", "acl_tdt_channel"]:
            builder.library(empty)


def layer_list(text: str) -> list[str]:
    layers = [layer for layer in text.split(",") if layer]
    for layer in layers:
        if layer not in PREFIXES:
            raise argparse.ArgumentTypeError(f"{layer!r} is not one of {', '.join(PREFIXES)}")
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--cc", default="cc", help="the C compiler")
    parser.add_argument("--cflags", default="", help="more compiler flags")
    parser.add_argument("--torch-npu", type=Path, metavar="DIR", help="add what the torch_npu package in DIR needs")
    parser.add_argument("--layout", choices=["classic", "split"], default="classic", help="split is CANN 8.5's")
    parser.add_argument("--hide", type=layer_list, default=[], help="layers to rename: acl, runtime, driver")
    # argparse would take the value in `--cflags -O0` for another option.
    words = iter(sys.argv[1:])
    args = parser.parse_args([f"{word}={next(words, '')}" if word == "--cflags" else word for word in words])
    if args.torch_npu and "acl" in args.hide:
        parser.error("torch_npu calls AscendCL by name, so --torch-npu cannot go with --hide acl")

    try:
        args.out.mkdir(parents=True, exist_ok=True)
        build(Builder(args.out, shlex.split(args.cc), shlex.split(args.cflags)), args.layout, args.hide, args.torch_npu)
    except subprocess.CalledProcessError:
        sys.exit(f"{parser.prog}: {args.cc} failed")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()

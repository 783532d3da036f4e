"""Training jobs with one planted leak each, on the line that has the scenario's name, and healthy ones."""

import collections
import contextlib
import functools
import random

import job
import torch
from scenario import MIB, batch, mlp, transformer

STEPS = 60
SCENARIOS = {}
alive = []
# With no Python frame of its own. Its blocks have 512 bytes more than it is asked for.
npu = functools.partial(torch.empty, dtype=torch.uint8, device="npu")


def train(each=lambda step, loss: None, model=None, rows=lambda: 8, make=torch.optim.Adam):
    model = model or mlp().npu()
    optimizer = make(model.parameters())
    for step in range(STEPS):
        loss = model(batch(rows())).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        each(step, loss)
    alive.append(optimizer)
    return model


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def varying():
    return random.Random(7).randrange


@scenario
def leak_kept_graph():
    model, losses = transformer().npu(), []

    def validate(step, loss):
        inputs = batch(2)
        losses.append(model(inputs).sum())  # leak_kept_graph

    # A graph also keeps its input.
    yield train(validate, model) and {"others": 1}


@scenario
def leak_growing_list():
    kept = []
    yield train(lambda *_: kept.append(npu(4096))) and {"per_step": 4608, "blocks": STEPS}  # leak_growing_list


@scenario
def leak_forward_hook():
    model, outputs = mlp().npu(), []
    model[0].register_forward_hook(lambda _, __, output: outputs.append(output.detach().clone()))  # leak_forward_hook
    yield train(model=model) and {"blocks": STEPS}


@scenario
def leak_backward_hook():
    model, seen = mlp().npu(), []
    model[0].bias.register_hook(lambda gradient: seen.append(gradient.clone()))  # leak_backward_hook
    yield train(model=model) and {"blocks": STEPS}


@scenario
def leak_direct_call():
    job.load()
    address = job.ctypes.c_void_p()
    malloc = job.function("aclrtMalloc")
    yield train(lambda *_: malloc(job.ctypes.byref(address), 4096, 0)) and {"blocks": STEPS}  # leak_direct_call


@scenario
def leak_pinned():
    kept = []
    yield train(lambda *_: kept.append(torch.empty(1 << 16).pin_memory())) and {"blocks": STEPS}  # leak_pinned


@scenario
def leak_every_tenth_step():
    kept = []

    def log(step, loss):
        if step % 10 == 0:
            kept.append(npu(4096))  # leak_every_tenth_step

    yield train(log) and {"per_step": 460, "blocks": STEPS // 10}


@scenario
def leak_in_a_package():
    import hoarder

    yield train(lambda _, loss: hoarder.note(loss)) and {"file": hoarder.__file__, "line": 4, "blocks": STEPS}


@scenario
def leak_varying_batches():
    kept, size = [], varying()

    def log(step, loss):
        kept.append(npu(size(1, 200) << 12))  # leak_varying_batches

    yield train(log, rows=lambda: size(1, 64)) and {"blocks": STEPS}


@scenario
def leak_by_concatenation():
    state = [npu(512)]

    def log(step, loss):
        state[0] = torch.cat([state[0], npu(4096)])  # leak_by_concatenation

    yield train(log) and {"blocks": 1}


@scenario
def leak_beside_larger_temporaries():
    kept = []

    def log(step, loss):
        kept.append([npu(size) for size in (64 * MIB, 512)][1])  # leak_beside_larger_temporaries

    yield train(log) and {"per_step": 1024}


@scenario
def leak_with_no_steps():
    model, outputs = mlp().npu(), []
    with torch.no_grad():
        for _ in range(STEPS):
            outputs.append(model(batch()))  # leak_with_no_steps
    yield {"blocks": STEPS}


@scenario
def leak_in_a_closure():
    model, kept = mlp().npu(), []
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        model(batch()).sum().backward()
        kept.append(npu(4096))  # leak_in_a_closure

    for _ in range(STEPS):
        optimizer.step(closure)
    yield {"per_step": 4608, "blocks": STEPS}


@scenario
def leak_that_starts_late():
    kept = {}

    def log(step, loss):
        if step == 0 or step >= 40:
            kept[step] = npu(4096)  # leak_that_starts_late

    yield train(log) and {"per_step": 4608}


@scenario
def leak_beside_a_slower_one_on_a_larger_line():
    def make(size):
        return npu(size)

    kept = [make(64 * MIB)]

    def log(step, loss):
        kept.append(make(512))
        kept.append(npu(4096))  # leak_beside_a_slower_one_on_a_larger_line

    yield train(log) and {"others": 1}


@scenario
def leak_until_the_device_is_full():
    kept = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            kept.append(npu(100 * MIB))  # leak_until_the_device_is_full
    yield


@scenario
def healthy_single_pass():
    layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(STEPS)).npu()

    def forward(hidden):
        hidden = hidden + 1
        for layer in layers:
            hidden = layer(hidden)
        return hidden

    forward(batch()).sum().backward()
    yield


@scenario
def healthy_adam():
    yield train() and {}


@scenario
def healthy_transformer():
    yield train(model=transformer().npu(), make=lambda weights: torch.optim.SGD(weights, 0.1, 0.9)) and {}


@scenario
def healthy_warm_up():
    kept = []
    yield train(lambda step, _: step < 12 and kept.append(npu(4 * MIB))) and {}


@scenario
def healthy_lazy_optimizer_state():
    experts = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(STEPS // 2)).npu()
    optimizer = torch.optim.Adam(experts.parameters())
    for step in range(STEPS):
        experts[step // 2](batch()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    yield


@scenario
def healthy_bounded_cache():
    recent = collections.deque(maxlen=STEPS * 2 // 3)
    yield train(lambda *_: recent.append(npu(MIB))) and {}


@scenario
def healthy_cache_by_shape():
    masks, size = {}, varying()
    yield train(lambda *_: masks.setdefault(size(1, 9), npu(MIB))) and {}


@scenario
def healthy_sawtooth():
    epoch = []

    def log(step, loss):
        if step % 16 == 0:
            epoch.clear()
        epoch.append(npu(MIB))

    yield train(log) and {}


@scenario
def healthy_pool_caching():
    yield train(lambda step, _: npu((step + 11) * 2 * MIB)) and {"reserved": torch.npu.memory_reserved()}


@scenario
def healthy_varying_batches():
    size, last = varying(), {}
    yield train(lambda *_: last.update(output=npu(size(1, 64) << 14)), rows=lambda: size(1, 64)) and {}


@scenario
def healthy_freed_later():
    kept = []
    model = train(lambda *_: kept.append(npu(MIB)))
    kept.clear()
    model(batch())
    yield


@scenario
def healthy_deep_model_and_nothing_more():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100))).npu()
    yield model and {}


@scenario
def healthy_inference():
    model = transformer().npu()
    with torch.no_grad():
        for _ in range(STEPS):
            model(batch())
    yield

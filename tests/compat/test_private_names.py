"""Every private name of torch and torchmetrics that the package relies on. An upgrade that drops one fails by name."""

import ast
import pkgutil
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.lr_scheduler import SequentialLR, StepLR
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_nanwatch.compat import distributed, fsdp, modules
from tests.adapters.lightning.test_private_names import NAMES as OF_LIGHTNING
from tests.support.ranks import ROOT, launch

#: Each is a path from a module of torch, or from one of the objects that ``specimens`` makes.
PATHS = """
    torch._C.DisableTorchFunction
    torch._C._are_functorch_transforms_active
    torch._C._autograd._get_sequence_nr
    torch._C._current_autograd_node
    torch._C._current_graph_task_id
    torch._C._distributed_c10d._create_work_from_future
    torch._C._dynamo.eval_frame.set_eval_frame
    torch._C._group_tensors_by_device_and_dtype
    torch._C._is_tracing
    torch._C._len_torch_dispatch_stack
    torch._C._nn._parse_to
    torch._C._set_grad_enabled
    torch._dynamo.eval_frame.skip_code
    torch.Tensor._indices
    torch._dynamo.convert_frame:FRAME_COUNTER
    torch._dynamo.callback:callback_handler.register_start_callback
    torch._dynamo.variables.nn_module:unpatched_nn_module_call
    torch._foreach_copy_
    torch._foreach_norm
    torch.autograd.Variable._execution_engine.queue_callback
    torch.distributed._broadcast_coalesced
    torch.distributed._functional_collectives
    torch.distributed.ProcessGroup._allgather_base
    torch.distributed.ProcessGroup._get_sequence_number_for_group
    torch.distributed.ProcessGroup._reduce_scatter_base
    torch.distributed.distributed_c10d._get_default_store
    torch.distributed.distributed_c10d._resolve_process_group
    torch.distributed.distributed_c10d._update_default_pg
    torch.distributed.distributed_c10d._world.pg_names
    torch.distributed.utils._to_kwargs
    torch.fx._symbolic_trace
    torch.multiprocessing.spawn:_wrap
    torch.nn.Module._wrapped_call_impl
    torch.nn.modules.batchnorm._BatchNorm
    torch.nn.modules.batchnorm._NormBase
    torch.nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced
    torch.ops._c10d_functional.all_reduce
    torch.ops._c10d_functional._wrap_tensor_autograd
    torch.ops._c10d_functional_autograd.all_gather_into_tensor
    torch.ops.aten.add.Tensor._schema
    torch.ops.c10d._allgather_base_
    torch.ops.c10d._reduce_scatter_base_
    torch.serialization._check_save_filelike
    torch.testing._internal.distributed.fake_pg
    torch.utils._python_dispatch.TorchDispatchMode
    torch.utils._python_dispatch._disable_current_modes
    torch.utils._pytree.tree_leaves
    torch.utils._pytree.tree_map
    torch.utils.data.DataLoader._get_iterator
    torch.utils.data.dataloader._BaseDataLoaderIter
    backend.options._timeout
    compiled._orig_mod
    compiled_function._torchdynamo_orig_callable
    ddp._comm_hooks
    ddp._delay_all_reduce_params
    ddp._get_ddp_logging_data
    ddp._join_config.enable
    ddp._passing_sync_batchnorm_handle
    ddp._use_python_reducer
    ddp.reducer._check_reducer_finalized
    ddp.reducer._get_zeros_like_grad_buckets
    fsdp1._fsdp_wrapped_module
    fsdp1._handle.flat_param._is_padding_mask
    fsdp1._handle.flat_param._numels_with_padding
    fsdp1._handle.flat_param._params
    fsdp2._get_fsdp_state
    fsdp2_entry._unsharded_param
    fsdp2_entry.sharded_param._spec
    fsdp2_entry.sharded_param._local_tensor
    fsdp2_state._fsdp_param_group
    fsdp2_state._fsdp_param_groups
    fsdp2_state._is_root
    fsdp2_state._reset_iter_state
    fsdp2_unit._all_gather_result
    fsdp2_unit._training_state
    fsdp2_unit._use_post_forward_mesh
    group._device_types
    group._get_backend
    iterator._base_seed
    iterator._index_sampler
    iterator._num_yielded
    layer._backward_hooks
    layer._backward_pre_hooks
    layer._buffers
    layer._call_impl
    layer._compiled_call_impl
    layer._modules
    layer._parameters
    metric._computed
    metric._reductions
    metric._sync_dist
    metric._to_sync
    metric._update_count
    optimizer._opt_called
    scaler._enabled
    scaler._get_scale_async
    scaler._per_optimizer_states
    schedule._milestones
    schedule._schedulers
    storage._cdata
    tensor._backward_hooks
    tensor._base
    tensor._post_accumulate_grad_hooks
    tensor._values
    tensor._version
    product.grad_fn._raw_saved_self
    product.grad_fn._saved_self
    tensor.grad_fn._sequence_nr
""".split()  # noqa: SIM905
#: Older releases lack these. The package does without them, or does not rerun steps under FSDP2.
RECENT = {"_fsdp_param_groups", "_reset_iter_state", "_wrap_tensor_autograd"}
NAMES = {name for path in PATHS for name in re.split("[.:]", path) if name.startswith("_")}
OF_NCCL = [{"_group_start", "_group_end"}, {"_start_coalescing", "_end_coalescing"}]  # A build with NCCL has a pair.
NAMES = NAMES.union(*OF_NCCL)
OF_PYTHON = {"_make", "_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
OF_PYTHON |= {"_normal_accessor", "_target", "_frozen_importlib", "_frozen_importlib_external"}
OF_STORED_CALLBACKS = {"_own_parts", "_resumed", "_guard"}
OF_OTHER_LIBRARIES = {"_target_", "_partial_", "_recursive_", *OF_LIGHTNING, "_DummyExperiment", "_epoch", "_sampler"}
PACKAGE = ROOT / "lightning_nanwatch"


def specimens():
    dist.init_process_group("gloo")
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters())
    schedule = SequentialLR(optimizer, [StepLR(optimizer, 1), StepLR(optimizer, 1)], [1])
    optimizer.step()
    sharded = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    tensor = sharded(torch.ones(2))
    return SimpleNamespace(
        backend=dist.group.WORLD._get_backend(torch.device("cpu")),
        group=dist.group.WORLD,
        compiled=torch.compile(layer),
        compiled_function=torch.compile(lambda: None),
        ddp=nn.parallel.DistributedDataParallel(layer),
        fsdp1=FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=True),
        fsdp2=sharded,
        iterator=iter(DataLoader([0])),
        layer=layer,
        metric=MeanMetric(),
        optimizer=optimizer,
        product=layer.weight * layer.weight,
        scaler=torch.amp.GradScaler("cpu"),
        schedule=schedule,
        storage=tensor.untyped_storage(),
        tensor=tensor,
    )


def missing_paths(rank):
    objects = specimens()
    try:
        objects.fsdp2_state = objects.fsdp2._get_fsdp_state()
        objects.fsdp2_unit = fsdp._units(objects.fsdp2)[0]
        objects.fsdp2_entry = objects.fsdp2_unit.fsdp_params[0]
    except (AttributeError, IndexError):  # The paths through these are then reported by name.
        pass
    distributed.functional_collectives()  # This registers their ops.
    missing = []
    for path in PATHS:
        try:
            pkgutil.resolve_name(path) if path.startswith("torch.") else attrgetter(path)(objects)
        except (AttributeError, ImportError):
            missing.append(path)
    return missing


@pytest.fixture(scope="module")
def missing():
    first = launch(missing_paths)[0]
    assert first.error is None, first.error
    return first.value


@pytest.mark.parametrize("path", PATHS)
def test_the_installed_torch_has(missing, path):
    if path.rpartition(".")[2] in RECENT and torch.__version__ < "2.13":
        pytest.skip("this release may be older than the name")
    assert path not in missing, f"torch {torch.__version__} no longer has {path}"


def test_the_installed_torch_has_the_files_in_which_collectives_are_recognised():
    files = [file.as_posix() for file in Path(torch.__file__).parent.rglob("_f*.py")]
    for ending in (fsdp.UNIT_FILE, modules.SYNC_BATCH_NORM_FILE):
        assert any(file.endswith(ending) for file in files), f"torch no longer has {ending}"


def nodes(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def private_names(*files):
    """The private names that these files import, read from other objects than ``self``, or spell in a string."""
    words = []
    found = nodes(files)
    fragments = {part for node in found if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(found) - fragments:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            words.append(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            words.append(node.value)
        elif isinstance(node, ast.keyword):
            words.append(node.arg)
        elif isinstance(node, ast.alias):
            words.append(node.name)
        elif isinstance(node, ast.ImportFrom):
            words.append(node.module)
    return {name for word in words for name in str(word).split(".") if re.fullmatch(r"_[a-zA-Z]\w*", name)}


def own_names():
    """The names of the package's own modules, functions and attributes."""
    files = list(PACKAGE.rglob("*.py"))
    names = {file.stem for file in files}
    for node in nodes(files):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            names.add(node.attr)
    return names


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build with NCCL")
def test_nccl_can_take_calls_together():
    assert any(each.issubset(dir(dist.ProcessGroupNCCL)) for each in OF_NCCL)


def test_the_list_is_what_compat_uses():
    used = private_names(*(PACKAGE / "compat").glob("*.py"))
    assert used - {"_torchdynamo", "_saved_"} == NAMES - {"_raw_saved_self", "_saved_self"}  # Compat spells prefixes.


def test_no_other_folder_uses_a_private_name_of_torch():
    """A private name counts as torch's unless it is known to be another's, so that a new one fails here too."""
    allowed = (own_names() | OF_PYTHON | OF_OTHER_LIBRARIES | OF_STORED_CALLBACKS) - (NAMES - OF_LIGHTNING)
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    others = {path: file for path, file in files.items() if not path.startswith("compat/")}
    assert [(path, name) for path, file in others.items() for name in private_names(file) - allowed] == []

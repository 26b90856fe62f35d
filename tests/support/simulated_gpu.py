"""A pytest plugin under which "cuda" is a second device. Its tensors compute on the CPU, and refuse to mix with others.

    python -m pytest -p simulated_gpu -n 0 -m simulated

It is too slow for a run that learns a task, leans on torch's private names, and says nothing about a real GPU's speed
or rounding. Importing it changes torch for the whole process.
"""

import sys

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, aten = torch.device("sim", 0), torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class OnDevice(torch.Tensor):
    """Says that it is on the device, and keeps its numbers in `plain`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain):
        layout = plain.shape, plain.stride(), plain.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=plain.dtype, device=DEVICE)
        self.plain = plain
        return self

    def __repr__(self):
        return f"OnDevice({self.plain})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "plain"})
        return twin

    def untyped_storage(self):
        return self.plain.untyped_storage()

    def data_ptr(self):
        return self.plain.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def check_devices(func, args, tensors):
    """As on CUDA, only copies, scalars and indices may come from the CPU."""
    if func in (aten.copy_.default, aten._to_copy.default):
        return
    strangers = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    if func in INDEXING and isinstance(args[0], OnDevice):
        strangers = [tensor for tensor in strangers if not any(tensor is index for index in args[1])]
    writes_to_cpu = func._schema.is_mutable and isinstance(args[0], torch.Tensor) and not isinstance(args[0], OnDevice)
    if strangers or writes_to_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def check_fused_adam(args):
    """CUDA's kernel needs a weight, its gradient and its averages to have one type and layout."""
    for group in zip(*args[:4], strict=True):
        strides = [tuple(s for s, size in zip(x.stride(), x.shape, strict=True) if size > 1) for x in group]
        assert len(set(strides)) == len({x.dtype for x in group}) == 1


def dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_device, asked = any(isinstance(tensor, OnDevice) for tensor in tensors), kwargs.get("device")
    to_device = from_device if asked is None else asked.type == "sim"
    if not (from_device or to_device):
        return func(*args, **kwargs)
    if func._can_decompose():
        with Dispatch():
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    if from_device:
        check_devices(func, args, tensors)
    if func is aten._fused_adam_.default:
        check_fused_adam(args)

    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.plain, (args, kwargs))
    if asked is not None:
        plain_kwargs["device"] = torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad():
        result = func(*plain_args, **plain_kwargs)
    if not to_device or result is None:
        return result
    if func._schema.is_mutable and isinstance(result, torch.Tensor):
        target = kwargs.get("out", args[0])
        if isinstance(target, OnDevice) and (target.shape, target.stride()) != (result.shape, result.stride()):
            with torch._C._DisableTorchDispatch():
                target.data = OnDevice(result)
        return target
    views_a_normal_tensor = func.is_view and not args[0].is_inference()
    with torch.inference_mode(torch.is_inference_mode_enabled() and not views_a_normal_tensor):
        return tree_map_only(torch.Tensor, OnDevice, result)


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def renamed(value):
    return "sim:0" if isinstance(value, str) and value == "cuda" else value


def lifted(index):
    if isinstance(index, tuple):
        return tuple(map(lifted, index))
    return torch.as_tensor(index).to(DEVICE) if isinstance(index, list | np.ndarray) else index


class Rename(TorchFunctionMode):
    """Turns "cuda" into the device, and catches the calls that build their data below the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = list(map(renamed, args)), {name: renamed(value) for name, value in (kwargs or {}).items()}
        if func is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and "sim" in str(kwargs.get("device")):
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            args[1] = lifted(args[1])
        if func is torch._has_compatible_shallow_copy_type:
            return False
        if func == torch.Tensor.data.__set__ and isinstance(args[1], OnDevice):
            args[0].plain = args[1].plain
        return func(*args, **kwargs)


def is_available():
    """True for the scripts and the tests. Libraries would go on to ask the real driver."""
    caller = sys._getframe(1).f_globals["__name__"].split(".")[0]
    return caller not in ("torch", "transformers", "peft", "accelerate")


torch.cuda.is_available = is_available
torch.autograd.set_multithreading_enabled(False)
Rename().__enter__()
Dispatch().__enter__()

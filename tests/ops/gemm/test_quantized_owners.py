"""Every code of each format: the plain decoding against the format's owner, and the kernels' against the plain one."""

import pytest
import torch

import moe_ops
from moe_ops import QuantizedWeight, grouped_mm

from .test_quantized import FORMATS, expanding

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
FLOAT_SCALES = (0.0, 1.0, 0.37, -2.5, 1e-30, 1e30, 1e-40, float("nan"))


def every_byte(rows):
    """Each row holds them all, from another start."""
    return ((torch.arange(256) + 7 * torch.arange(rows)[:, None]) % 256).to(torch.uint8)[None]


def every_code(format, rows=32):
    data = every_byte(rows)

    def floats(*shape):
        return torch.tensor(FLOAT_SCALES)[torch.arange(shape[0] * shape[1]).view(1, *shape) // 3 % len(FLOAT_SCALES)]

    if format == "fp8":
        return QuantizedWeight(format, data.view(E4M3), floats(rows, 1))
    if format == "int8":
        return QuantizedWeight(format, data.view(torch.int8), floats(rows, 1))
    if format == "mxfp4":
        return QuantizedWeight(format, data, every_byte(rows // 16).view(1, rows, 16))
    if format == "mxfp8":
        return QuantizedWeight(format, data.view(E4M3), every_byte(rows // 32).view(1, rows, 8))
    if format == "nvfp4":
        return QuantizedWeight(format, data, every_byte(rows // 8).view(1, rows, 32).view(E4M3), torch.tensor([0.37]))
    if format == "int4":
        return QuantizedWeight(format, data.view(torch.int32), floats(rows, 16).to(BF16))
    return QuantizedWeight(format, data, floats(rows, 8))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_decodes_to(w, theirs):
    """Also with a last block that is partial. The owners pad such a row, or refuse it, so theirs is cut short."""
    assert_same(w.dequantize(theirs.dtype)[0], theirs)
    short = QuantizedWeight(w.format, w.data[..., :-1], w.scale, w.global_scale)
    assert_same(short.dequantize(theirs.dtype)[0], theirs[:, : short.shape[2]])


def test_block_fp8_as_transformers():
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    if not hasattr(fp8.Fp8Dequantize, "_dequantize_one"):
        pytest.skip("this transformers has no such function")
    data = every_byte(512).view(E4M3)
    scale = torch.tensor(FLOAT_SCALES).view(1, 4, 2)
    theirs = fp8.Fp8Dequantize(None)._dequantize_one(data, scale)
    assert_same(QuantizedWeight("fp8", data, scale).dequantize(theirs.dtype), theirs)
    # The last blocks may be partial.
    assert_same(QuantizedWeight("fp8", data[:, :400, :200], scale).dequantize(theirs.dtype), theirs[:, :400, :200])


def test_mxfp8_as_pytorchs_own_dtypes():
    w = every_code("mxfp8")
    assert_decodes_to(w, w.data[0].float() * w.scale[0].view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1))


def test_row_fp8_and_int8_as_torchao():
    ao = pytest.importorskip("torchao.quantization")
    w = every_code("fp8")
    assert_decodes_to(w, ao.Float8Tensor(w.data, w.scale, block_size=[1, 1, 256], dtype=FP32).dequantize()[0])
    data, scale = w.data.view(8, 4, 256), torch.tensor(FLOAT_SCALES).view(8, 1, 1)
    theirs = ao.Float8Tensor(data, scale, block_size=[1, 4, 256], dtype=FP32).dequantize()
    assert_same(QuantizedWeight("fp8", data, scale).dequantize(FP32), theirs)
    w = every_code("int8")
    assert_decodes_to(w, ao.Int8Tensor(w.data, w.scale, [1, 1, 256], FP32).dequantize()[0])


def test_torchao_tensors_are_refused_with_the_way_to_pass_them():
    ao = pytest.importorskip("torchao.quantization")
    w = ao.Int8Tensor.from_hp(torch.randn(2, 8, 8), granularity=ao.PerRow())
    with pytest.raises(TypeError, match=r"w is torchao's Int8Tensor; pass its qdata and scale as a moe_ops\.Quant"):
        grouped_mm(torch.randn(3, 8), w, torch.tensor([1, 3]))


def test_mxfp4_as_transformers():
    """It reads the scale 255 as 2 ** 128, where the OCP's specification and torchao have NaN."""
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    w = every_code("mxfp4")
    w = QuantizedWeight("mxfp4", w.data, w.scale.clamp(max=254))
    theirs = mxfp4.convert_moe_packed_tensors(w.data.unflatten(2, (16, 16)), w.scale, dtype=FP32)
    assert_decodes_to(w, theirs[0].T.cpu())


def test_mxfp4_as_torchao():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    w = every_code("mxfp4")
    theirs = mx.to_dtype(w.data[0], w.scale[0].view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, FP32)
    assert_decodes_to(w, theirs)


def test_nvfp4_as_torchao():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    w = every_code("nvfp4")
    by_scale = []
    for scale in torch.tensor(FLOAT_SCALES):
        by_scale.append(nv.NVFP4Tensor(w.data[0], w.scale[0], 16, FP32, scale).dequantize(FP32))
        assert_decodes_to(QuantizedWeight("nvfp4", w.data, w.scale, scale[None]), by_scale[-1])
    by_rows = QuantizedWeight("nvfp4", w.data, w.scale, torch.tensor(FLOAT_SCALES).repeat(4)[None])
    assert_decodes_to(by_rows, torch.stack([by_scale[row % 8][row] for row in range(32)]))


@pytest.mark.parametrize("group", [32, 64, 128, 512])
def test_int4_as_compressed_tensors(group):
    packing = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    forward = pytest.importorskip("compressed_tensors.quantization.lifecycle.forward")
    w = every_code("int4")
    w = QuantizedWeight("int4", w.data, w.scale.flatten()[: 32 * 512 // group].view(1, 32, -1))
    args = pytest.importorskip("compressed_tensors.quantization").QuantizationArgs(num_bits=4, group_size=group)
    codes = packing.unpack_from_int32(w.data[0], 4, w.shape[1:])
    assert_decodes_to(w, forward.dequantize(codes, w.scale[0], args=args))


def test_nf4_as_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    dense = torch.randn(1, 32, 512)
    data, state = bnb.quantize_4bit(dense[0], blocksize=64, quant_type="nf4")
    theirs = QuantizedWeight("nf4", data.view(1, 32, 256), state.absmax.view(1, 32, 8))
    ours = moe_ops.quantize_weight(dense, "nf4")
    assert torch.equal(ours.scale, theirs.scale) and (ours.data != theirs.data).float().mean() < 0.01
    w = every_code("nf4")
    state.absmax = w.scale.flatten()
    assert_decodes_to(w, bnb.dequantize_4bit(w.data.view(-1, 1), state).view(32, 512))


@pytest.mark.parametrize("format", FORMATS)
def test_the_kernels_decode_every_code(kernels, format):
    """A group of one row, which holds a 1, times an expert of one row shows that row, with its NaNs where they are."""
    w = every_code(format).to(kernels.device)
    global_scale = None if w.global_scale is None else w.global_scale.expand(32)
    w = QuantizedWeight(format, w.data.transpose(0, 1), w.scale.transpose(0, 1), global_scale)
    ones, offsets = torch.ones(32, 1, dtype=BF16, device=w.device), torch.arange(1, 33, device=w.device)
    expected = w.dequantize(BF16)[:, 0]
    assert_same(moe_ops.grouped_mm(ones, w, offsets), expected)
    kernels.assert_ran("grouped_mm")
    if format == "nvfp4":
        with expanding(1 << 20):
            assert_same(moe_ops.grouped_mm(ones, w, offsets), expected)
        kernels.assert_ran("expand")

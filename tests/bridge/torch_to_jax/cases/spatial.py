"""Padding, convolution, pooling, resizing and sampling."""

from torch.nn import functional as F

from tests.bridge.torch_to_jax.cases.common import NUMERICAL, case, flat, rows


@case((1, 3, 3, 4))
def padding(x):
    amounts = (x[0], (2, 1)), (x, (1, -1, 0, 2)), (x, (1, 0, 0, 1, 2, 1))
    padded = [F.pad(each, amount, mode) for each, amount in amounts for mode in ("reflect", "replicate")]
    return flat(*padded, F.pad(x, (1, -1, 2, 0), value=0.5), F.pad(x, (1, 2, 0, 1), "circular"))


@case((2, 4, 9), (4, 2, 3), (4,))
def convolution_1d(x, weight, bias):
    grouped = F.conv1d(x, weight, bias, 2, 1, 2, 2), F.conv1d(x, weight[:, :1], None, 1, "same", 1, 4)
    transposed = (
        F.conv_transpose1d(x, weight, bias, 2, 1, 1, 2),
        F.conv_transpose1d(x, weight, None, 1, 3, 1, 1, 2),
    )
    return flat(*grouped, *transposed, F.conv1d(x[:, :2], weight, bias, 4))


@case((2, 2, 6, 7), (2, 2, 3, 2), (2,))
def convolution_2d(x, weight, bias):
    plain = F.conv2d(x, weight, bias, (2, 1), (1, 0), (1, 2)), F.conv2d(x[0], weight, None, (3, 2))
    return flat(
        *plain, F.conv2d(x, weight, None, 2, 2), F.conv_transpose2d(x, weight, bias, 2, (1, 0), (0, 1))
    )


@case((1, 2, 3, 4, 4), (2, 2, 2, 1, 2))
def convolution_3d(x, weight):
    return flat(
        F.conv3d(x, weight, None, (1, 2, 2), (1, 0, 1)), F.conv_transpose3d(x, weight, None, (2, 1, 1))
    )


@case((2, 2, 4, 5))
def unfold_and_fold(x):
    options = {"kernel_size": (2, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
    columns = F.unfold(x, **options)
    return columns, F.fold(columns.sin(), (4, 5), **options)


@case((1, 2, 5, 6))
def max_pooling(x):
    x = x + (x.round() - x).detach()
    fixed = (
        F.max_pool1d(x[0], 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool3d(x, 2, 1, 0, (1, 2, 2)),
    )
    adaptive = F.adaptive_max_pool2d(x, (2, 4)), F.adaptive_max_pool3d(x, (1, 2, 3))
    fractional = F.fractional_max_pool2d(x, 2, (3, 3)), F.fractional_max_pool3d(x, 1, (1, 2, 3))
    return flat(*fixed, *adaptive, *fractional)


@case((0, 2, 5, 6))
def an_empty_batch(x):
    return F.adaptive_avg_pool2d(x, 3)


@case((1, 2, 5, 6))
def average_pooling(x):
    edges = (
        F.avg_pool2d(x, 3, 2, 1, True),
        F.avg_pool2d(x, (3, 2), 2, 1, True, False),
        F.avg_pool1d(x[0], 2, 3),
    )
    adaptive = (
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_avg_pool3d(x, (1, 7, 4)),
        F.adaptive_avg_pool2d(x, 1),
    )
    return flat(*edges, *adaptive, F.avg_pool3d(x, 2, divisor_override=3), F.lp_pool2d(x, 2, 2))


@case((1, 2, 3, 5))
def nearest_resizing(x):
    calls = (x[0], {"size": 13}), (x, {"scale_factor": (2, 0.7)}), (x[None], {"size": (3, 2, 10)})
    return flat(
        *(F.interpolate(y, mode=m, **size) for y, size in calls for m in ("nearest", "nearest-exact"))
    )


@case((1, 2, 4, 5))
def smooth_resizing(x):
    calls = (x[0], "linear"), (x, "bilinear"), (x, "bicubic"), (x[None], "trilinear")
    scaled = [F.interpolate(y, scale_factor=1.7, mode=mode) for y, mode in calls]
    aligned = [F.interpolate(x, (7, 3), mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")]
    return flat(*scaled, *aligned)


@case((1, 2, 9, 4))
def antialiased_resizing(x):
    return flat(*(F.interpolate(x, (4, 6), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")))


@case((2, 2, 3, 4), (2, 2, 3, 2), reference=NUMERICAL)
def grid_sample_2d(x, grid):
    options = ("bilinear", "zeros", False), ("bilinear", "reflection", True), ("nearest", "border", False)
    return rows(*(F.grid_sample(x, grid, *each) for each in (*options, ("bicubic", "reflection", False))))


@case((1, 2, 3, 2, 4), (1, 3, 4), reference=NUMERICAL)
def affine_grid_3d(x, theta):
    sampled = F.grid_sample(x, F.affine_grid(theta, (1, 2, 2, 3, 2), False), "bilinear", "border", False)
    return sampled, F.affine_grid(theta[:, :2, :3], (1, 1, 3, 2), True)

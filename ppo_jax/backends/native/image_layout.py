"""Describes an image encoder to the native kernels, as the `Encoder` of src/network.h."""

from typing import assert_never

import jax

from ppo_jax.backends.native import records
from ppo_jax.backends.native.allocation import Arena, Parameters, row_stride
from ppo_jax.backends.native.records import ImageLayer, Map, Path
from ppo_jax.policy import stages

_GROUP_FLOATS = 2**16  # in the maps of the images that a thread takes at once, to fit its L2 cache
_LARGEST_GROUP = 16


class WaveMemory:
    """A wave's memory. A pass that does not train has only the `forward` part, and the rest follows that."""

    def __init__(self) -> None:
        self.forward, self.backward = Arena(), Arena()

    def completed(self, encoder: records.Encoder) -> records.Encoder:
        """Places what an encoder needs for training, once all encoders have their `forward` part."""
        if not encoder.layers:
            return encoder

        def take(count: int) -> int:
            return self.forward.size + self.backward.take(count)

        first, *kept, last = encoder.maps
        return encoder._replace(
            maps=[first, *(x._replace(at=take(x.stride)) for x in kept), last],
            flat=encoder.flat._replace(grad_at=take(encoder.flat.stride)),
            output=encoder.output._replace(grad_at=take(encoder.output.stride)),
        )


def image_encoder(
    stage: stages.ImageEncoder,
    path: Path,
    argument: int,
    params: Parameters,
    wave: WaveMemory,
) -> records.Encoder:
    """Returns an encoder whose parameters are at `path`, for `WaveMemory.completed`."""
    first_param = params.packed.end
    layers, maps = _layers_and_maps(stage, path, params)
    conv_params = records.Range(first_param, params.packed.end)
    local = Arena()
    for i, x in enumerate(maps):
        stride = row_stride((x.height + 2 * x.border) * (x.width + 2 * x.border) * x.channels)
        maps[i] = x._replace(stride=stride, local_at=local.take(stride))
    flat = wave.forward.tensor(maps[-1].height * maps[-1].width * maps[-1].channels)
    maps[-1] = maps[-1]._replace(at=flat.at)
    kernel = params.matrix((*path, "dense", "kernel"), flat.width, stage.width, flows=True)
    return records.Encoder(
        argument,
        layers,
        maps,
        dense=[kernel, params.matrix((*path, "dense", "bias"), 1, stage.width)],
        flat=flat,
        output=wave.forward.tensor(stage.width),
        group=min(max(_GROUP_FLOATS // local.size, 1), _LARGEST_GROUP),
        local_floats=local.size,
        multiply_adds=sum(
            layer.params[0].rows * x.height * x.width * x.channels
            for layer, x in zip(layers, maps[1:], strict=True)
            if layer.params
        ),
        conv_params=conv_params,
    )


def _layers_and_maps(
    stage: stages.ImageEncoder, path: Path, params: Parameters
) -> tuple[list[ImageLayer], list[Map]]:
    """Returns the layers, and the shape of the image and of each layer's result."""
    layers, maps = list[ImageLayer](), [Map(*stage.shape)]

    def slide(layer: stages.Conv | stages.MaxPool, channels: int) -> tuple[int, int, int]:
        """Adds a layer's map. Returns its padding above and to the left, and its largest on any side."""
        sides = maps[-1][:2]
        pads = jax.lax.padtype_to_pads(sides, [layer.window] * 2, [layer.stride] * 2, layer.padding)
        height, width = (
            (x + sum(pad) - layer.window) // layer.stride + 1 for x, pad in zip(sides, pads, strict=True)
        )
        maps.append(Map(height, width, channels))
        return pads[0][0], pads[1][0], max(*pads[0], *pads[1])

    def convolve(conv: stages.Conv, skip: int = -1) -> None:
        top, left, border = slide(conv, conv.channels)
        maps[-2] = maps[-2]._replace(border=border)
        patch = conv.window**2 * maps[-2].channels
        kernel = params.matrix((*path, conv.name, "kernel"), patch, conv.channels, flows=bool(layers))
        both = [kernel, params.matrix((*path, conv.name, "bias"), 1, conv.channels)]
        layers.append(ImageLayer(records.CONV, skip, conv.window, conv.stride, top, left, conv.relu, both))

    def rectify() -> None:
        layers.append(ImageLayer(records.RELU))
        maps.append(maps[-1])

    for layer in stage.layers:
        match layer:
            case stages.Conv():
                convolve(layer)
            case stages.MaxPool(window, stride):
                top, left, _ = slide(layer, maps[-1].channels)
                layers.append(ImageLayer(records.MAX_POOL, -1, window, stride, top, left))
            case stages.Relu():
                rectify()
            case stages.Residual(first, second):
                skip = len(maps) - 1
                rectify()
                convolve(first)
                convolve(second, skip)
            case _:
                assert_never(layer)
    return layers, maps

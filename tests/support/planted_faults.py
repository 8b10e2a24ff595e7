"""Ascend doubles with faults that the self-test's few tokens do not reach."""

import torch

from tests.support.device_doubles import LenientNpu

# More rows than the self-test has.
_TILE = 64


class LateRowsNpu(LenientNpu):
    """Its SwiGLU has the right value, and loses a tenth of the gradient after the first tile of rows."""

    def all_kernels(self):
        kernels = super().all_kernels()
        right = kernels["swiglu"].run

        def run(inputs):
            late = (torch.arange(len(inputs), device=inputs.device) >= _TILE).view(-1, *[1] * (inputs.dim() - 1))
            return right(torch.where(late, 0.9 * inputs + 0.1 * inputs.detach(), inputs))

        return {**kernels, "swiglu": kernels["swiglu"]._replace(run=run)}


class SaturatingNpu(LenientNpu):
    """Its SwiGLU cuts large inputs off."""

    def all_kernels(self):
        kernels = super().all_kernels()
        right = kernels["swiglu"].run
        return {**kernels, "swiglu": kernels["swiglu"]._replace(run=lambda inputs: right(inputs.clamp(-30, 30)))}


class WideDecodingNpu(LenientNpu):
    """Its decoding attention forgets the softmax's scale in a batch of more than 32 rows."""

    def all_kernels(self):
        kernels = super().all_kernels()
        right = kernels["paged_attention"].run

        def run(query, keys, values, batch, scale, latent_query):
            return right(query, keys, values, batch, 1.0 if len(query) > 32 else scale, latent_query)

        return {**kernels, "paged_attention": kernels["paged_attention"]._replace(run=run)}


def install_as_plugins(folder):
    info = folder / "planted-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1.0\n")
    classes = {"late_rows": "LateRowsNpu", "saturating": "SaturatingNpu", "wide_decoding": "WideDecodingNpu"}
    entries = "\n".join(f"{name} = {__name__}:{target}" for name, target in classes.items())
    (info / "entry_points.txt").write_text(f"[mindrl.devices]\n{entries}\n")
    return folder

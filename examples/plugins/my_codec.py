"""A codec that sends a sign for each entry, and one scale for each parameter.

In this folder:

    fedalign run quickstart --set upload.name=my_codec:Signs
"""

import numpy as np
import torch

from fedalign.codecs import Codec


class Signs(Codec):
    error_feedback = True  # each client adds what was lost to its next update

    def encode(self, update, context):
        parts = update.split(list(context.sizes.values()))
        scales = torch.stack([part.abs().sum() / max(1, len(part)) for part in parts])
        return {"signs": torch.from_numpy(np.packbits((update > 0).cpu().numpy())), "scales": scales}

    def decode(self, encoded, context):
        signs = torch.from_numpy(np.unpackbits(encoded["signs"].cpu().numpy(), count=context.size))
        scales = encoded["scales"].cpu().repeat_interleave(torch.tensor(list(context.sizes.values())))
        return scales * (2.0 * signs - 1)

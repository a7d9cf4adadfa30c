"""What the tests of megatron_forward_backward share."""

import rlcore
from tests import tiny as t

BATCH = t.make_batch([13, 5, 21, 4, 9, 16])
EXAMPLE = rlcore.LossPostProcessor(t.example_loss, entropy=True)


def start(folder, layout=None, ddp=None, **settings):
    rlcore.init_distributed(**layout or {})
    model = rlcore.load_pretrained(folder, **settings)
    return rlcore.wrap_ddp(model, t.ddp_config(**ddp or {}))

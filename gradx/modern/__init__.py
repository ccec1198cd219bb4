"""Recent methods: matrix optimizers, Schedule-Free, SAM, cautious updates and 8-bit state."""

from gradx.modern.adaptive import scale_by_adam_atan2, scale_by_ademamix, scale_by_adopt, scale_by_mars
from gradx.modern.caution import cautious, cautious_weight_decay
from gradx.modern.iterate_averaging import schedule_free, schedule_free_eval_params
from gradx.modern.kron_rule import scale_by_kron
from gradx.modern.matrix_optimizers import kron, mars, muon, normuon, shampoo, soap
from gradx.modern.optimizers import adam_atan2, ademamix, adopt, schedule_free_adamw, schedule_free_sgd
from gradx.modern.orthogonal import orthogonalize, scale_by_neuron_rms
from gradx.modern.plateau import reduce_on_plateau
from gradx.modern.quantization import quantized
from gradx.modern.rate_estimation import prodigy
from gradx.modern.shampoo_rule import scale_by_shampoo
from gradx.modern.sharpness import normalize, sam
from gradx.modern.soap_rule import scale_by_soap
from gradx.modern.views import MatrixAxes, MuonDimensionNumbers, matrix_shapes

__all__ = [
    "MatrixAxes",
    "MuonDimensionNumbers",
    "adam_atan2",
    "ademamix",
    "adopt",
    "cautious",
    "cautious_weight_decay",
    "kron",
    "mars",
    "matrix_shapes",
    "muon",
    "normalize",
    "normuon",
    "orthogonalize",
    "prodigy",
    "quantized",
    "reduce_on_plateau",
    "sam",
    "scale_by_adam_atan2",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_kron",
    "scale_by_mars",
    "scale_by_neuron_rms",
    "scale_by_shampoo",
    "scale_by_soap",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "shampoo",
    "soap",
]

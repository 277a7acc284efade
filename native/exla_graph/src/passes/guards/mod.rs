//! The pass that keeps programs from reaching XLA in a form that it miscompiles.
//!
//! Each guard is a rule that is named after its fault, and keeps the program's meaning. The faults
//! were seen with the CPU plugin, but most are in passes that all of XLA's back ends share. Those
//! guards apply to every target. The others say what a GPU gets, and portable text gets them all.
//!
//! | Guard | Without it |
//! |---|---|
//! | `overlapping_update` | an update that is read from the tensor that it overwrites reads its own writes |
//! | `unclamped_start` | a slice of a slice, or an update of an updated slice, goes elsewhere if a start is out of range |
//! | `negative_padding` | a window aborts the VM, and a convolution reads past its rows |
//! | `undone_crop` | a padded window sees the elements that a pad before it removed |
//! | `mixed_groups` | a NaN in one group of an f64 convolution reaches the others |
//! | `unsaturated_erf` | `erf(10)` is 0.99999982 in f32, and GELU of -1.0e10 is -894 |
//! | `folded_tensor` | a gather or convolution of constants comes out in another order |
//! | `folded_float` | `max` and `min` of constants lose NaN |
//! | `reversed_fold` | reversing the result of a fold can abort the VM |
//! | `wrapped_square`, `wrapped_abs` | a square or an `abs` that wraps around is taken to be positive |
//! | `negative_modulus` | `(iota - 3) % -3` has the wrong signs |
//! | `rewritten_division` | `floor(41 / 41)` is 0, and `(a / b) / c` overflows as `a / (b * c)` |
//! | `cancelled_function` | `log(exp(95))` is 95 and not infinity |
//! | `regrouped_constants` | `(x + 2²³) - 2²³` is `x`, and not `x` rounded |
//! | `rewritten_product` | NaN times the 0 of an identity matrix is 0, and `exp(a) * exp(b)` is `exp(a + b)` |
//! | `approximate_root` | on a GPU, the f32 root of a perfect square may be just under it |
//! | `running_total` | the dot product of 20 million ones is 16,777,216 |
//!
//! A GPU gets neither `mixed_groups` nor `reversed_fold`, `overlapping_update` only where the update may read the
//! tensor, and `running_total` only for sums 16 times as long. Only a GPU gets `approximate_root`.

mod accumulation;
mod convolutions;
mod floats;
mod folding;
mod integers;
mod padding;
mod roots;
mod slices;
mod tools;

use crate::rewrite::{self, Log};
use crate::{GPU_LIBRARIES, Module, Result, Target};

pub fn apply(module: &Module, target: Target, log: &mut Log) -> Result<Module> {
    // A rule sees what the rules before it made of a node, so those that keep a node's kind come first.
    let families = [
        slices::rules(target),
        floats::rules(),
        folding::rules(target),
        integers::rules(),
        padding::rules(),
        convolutions::rules(target == Target::Cuda && log.allows(GPU_LIBRARIES)),
        accumulation::rules(target),
        roots::rules(target),
    ];
    rewrite::apply(module, &families.into_iter().flatten().collect::<Vec<_>>(), log)
}

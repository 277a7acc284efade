//! The four number types, and exact scaling.

use faer::traits::ComplexField;
use faer::{MatMut, MatRef, c32, c64};

/// Single numbers are worked on as `c64`, so that the code for them need not be generic.
pub trait Scalar: ComplexField + bytemuck::Pod {
    const EPSILON: f64;
    /// The smallest normal number.
    const SMALLEST: f64;

    fn widen(self) -> c64;
    fn narrow(value: c64) -> Self;

    /// The larger magnitude of the two parts, which cannot overflow.
    #[inline]
    fn extent(self) -> f64 {
        self.widen().re.abs().max(self.widen().im.abs())
    }

    /// Whether it is zero or subnormal, and so has no reciprocal.
    #[inline]
    fn is_tiny(self) -> bool {
        self.widen().re.abs() < Self::SMALLEST && self.widen().im.abs() < Self::SMALLEST
    }

    /// Multiplies by `2^exponent`, in two steps since that power may be out of range itself.
    #[inline]
    fn shifted(self, exponent: i32) -> Self {
        Self::narrow(self.widen() * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2))
    }
}

macro_rules! scalars {
    ($real:ty, $complex:ty) => {
        impl Scalar for $real {
            const EPSILON: f64 = <$real>::EPSILON as f64;
            const SMALLEST: f64 = <$real>::MIN_POSITIVE as f64;

            #[inline]
            fn widen(self) -> c64 {
                c64::new(self.into(), 0.0)
            }

            #[inline]
            fn narrow(value: c64) -> Self {
                value.re as $real
            }
        }

        impl Scalar for $complex {
            const EPSILON: f64 = <$real as Scalar>::EPSILON;
            const SMALLEST: f64 = <$real as Scalar>::SMALLEST;

            #[inline]
            fn widen(self) -> c64 {
                c64::new(self.re.into(), self.im.into())
            }

            #[inline]
            fn narrow(value: c64) -> Self {
                Self::new(value.re as $real, value.im as $real)
            }
        }
    };
}

scalars!(f32, c32);
scalars!(f64, c64);

/// The power of two that is just above `size`, or 0 if there is none.
pub fn exponent(size: f64) -> i32 {
    if size > 0.0 && size.is_finite() { size.log2().ceil() as i32 } else { 0 }
}

/// The number of magnitude 1 in the direction of `value`. That of zero is 1.
pub fn phase(value: c64) -> c64 {
    if value == c64::ZERO { c64::ONE } else { value / value.norm() }
}

/// Brings the norm of a column-major matrix near 1, and returns the exponent that it was divided by.
pub fn normalize<T: Scalar>(mut a: MatMut<'_, T>) -> i32 {
    let norm = |a: MatRef<'_, T>| faer::traits::math_utils::from_real::<T>(&a.norm_l2()).extent();
    let (mut size, mut total) = (norm(a.as_ref()), 0);
    // Near the ends of the range the norm is rough or infinite, and the largest entry serves first.
    if !(T::SMALLEST.sqrt()..T::SMALLEST.sqrt().recip()).contains(&size) {
        let entries = a.as_ref().col_iter().flat_map(|column| column.iter());
        total = exponent(entries.fold(0.0, |largest, x| x.extent().max(largest)));
        for column in a.as_mut().col_iter_mut() {
            column.iter_mut().for_each(|x| *x = x.shifted(-total));
        }
        size = norm(a.as_ref());
    }
    let factor = T::narrow(2f64.powi(-exponent(size)).into());
    a.col_iter_mut().for_each(|column| scale(entries(column), factor));
    total + exponent(size)
}

pub fn entries<T>(column: faer::ColMut<'_, T>) -> &mut [T] {
    column.try_as_col_major_mut().expect("it is column-major").as_slice_mut()
}

pub fn scale<T: Scalar>(values: &mut [T], factor: T) {
    values.iter_mut().for_each(|x| *x = faer::traits::math_utils::mul(x, &factor));
}

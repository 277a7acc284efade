//! A tensor's elements as places in memory, so that rearranging them moves nothing.

use std::ops::Range;

use exla_graph::Dims;
use smallvec::SmallVec;

/// The size of an axis, and how many elements apart its entries are.
pub type Axes = SmallVec<[(usize, isize); 6]>;

#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub offset: isize,
    pub axes: Axes,
}

impl View {
    pub fn dense(dims: &[usize]) -> Self {
        let (mut axes, mut stride): (Axes, _) = (dims.iter().map(|&dim| (dim, 0)).collect(), 1);
        for axis in axes.iter_mut().rev() {
            (axis.1, stride) = (stride, stride * axis.0 as isize);
        }
        Self { offset: 0, axes }
    }

    pub fn dims(&self) -> Dims {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// Whether the elements follow each other in row-major order, from the offset on.
    pub fn is_contiguous(&self) -> bool {
        self.count() == 0 || matches!(self.merged().axes[..], [(_, 1)])
    }

    /// The places from the lowest to the highest.
    pub fn span(&self) -> Range<isize> {
        let reaches = || self.axes.iter().map(|&(size, stride)| (size as isize - 1) * stride);
        let below: isize = reaches().filter(|&reach| reach < 0).sum();
        let above: isize = reaches().filter(|&reach| reach > 0).sum();
        self.offset + below..self.offset + above + 1
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        Self { offset: self.offset, axes: order.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Keeps `count` elements of `axis`, from `start` on and `step` apart.
    pub fn narrow(&mut self, axis: usize, start: usize, count: usize, step: isize) {
        let stride = self.axes[axis].1;
        self.offset += start as isize * stride;
        self.axes[axis] = (count, if count > 1 { stride * step } else { 0 });
    }

    pub fn reversed(&self, axes: &[usize]) -> Self {
        let mut view = self.clone();
        axes.iter()
            .for_each(|&axis| view.narrow(axis, self.axes[axis].0 - 1, self.axes[axis].0, -1));
        view
    }

    /// Axis `i` becomes axis `axes[i]` of `dims`, and the elements repeat along the others.
    pub fn broadcast(&self, dims: &[usize], axes: &[usize]) -> Self {
        let mut view =
            Self { offset: self.offset, axes: dims.iter().map(|&dim| (dim, 0)).collect() };
        for (&axis, &(size, stride)) in axes.iter().zip(&self.axes) {
            view.axes[axis].1 = if size > 1 { stride } else { 0 };
        }
        view
    }

    /// Broadcasts with the last axes aligned.
    pub fn broadcast_to(&self, dims: &[usize]) -> Self {
        self.broadcast(dims, &(dims.len() - self.axes.len()..dims.len()).collect::<Dims>())
    }

    /// The same elements in the same order under other dimensions, if strides can express that.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let (mut runs, mut axes) = (self.merged().axes, Self::dense(dims).axes);
        for axis in axes.iter_mut().rev().filter(|axis| axis.0 > 1) {
            let (size, stride) = runs.pop().filter(|run| run.0 % axis.0 == 0)?;
            axis.1 = stride;
            runs.extend((size > axis.0).then(|| (size / axis.0, stride * axis.0 as isize)));
        }
        Some(Self { offset: self.offset, axes })
    }

    /// The same places with as few axes as possible, but at least one.
    pub fn merged(&self) -> Self {
        let mut axes = Axes::new();
        for &(size, stride) in self.axes.iter().filter(|(size, _)| *size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { offset: self.offset, axes }
    }

    /// The place of the element with this row-major number.
    #[inline]
    pub fn place(&self, index: usize) -> isize {
        self.offset + place(&self.axes, index)
    }
}

#[inline]
pub fn place(axes: &[(usize, isize)], mut index: usize) -> isize {
    let Some((outermost, inner)) = axes.split_first() else { return 0 };
    let mut place = 0;
    for &(size, stride) in inner.iter().rev() {
        place += (index % size) as isize * stride;
        index /= size;
    }
    place + index as isize * outermost.1
}

/// Fills `places` with those of the elements from number `first` on.
pub fn places(axes: &[(usize, isize)], mut first: usize, mut places: &mut [isize]) {
    let (size, stride) = axes.last().copied().unwrap_or((1, 0));
    while !places.is_empty() {
        let along = if axes.len() > 1 { first % size } else { first };
        let (run, rest) = places.split_at_mut((size - along).min(places.len()));
        let mut next = place(axes, first);
        run.iter_mut().for_each(|dst| (*dst, next) = (next, next + stride));
        (first, places) = (first + run.len(), rest);
    }
}

/// Drops axes of one element, and joins neighbours that every view walks as one. The views must have
/// the same dimensions. The axes from `boundary` on are not joined to those before.
pub fn merge_together(views: &mut [View], boundary: usize) {
    let Some(dims) = views.first().map(View::dims) else { return };
    let mut inner = None::<usize>;
    for axis in (0..dims.len()).rev() {
        let follows = |view: &View, inner: usize| {
            view.axes[axis].1 == view.axes[inner].1 * view.axes[inner].0 as isize
        };
        match inner {
            _ if dims[axis] == 1 => {}
            Some(inner)
                if (axis < boundary) == (inner < boundary)
                    && views.iter().all(|view| follows(view, inner)) =>
            {
                for view in views.iter_mut() {
                    view.axes[inner].0 *= std::mem::replace(&mut view.axes[axis].0, 1);
                }
            }
            _ => inner = Some(axis),
        }
    }
    views.iter_mut().for_each(|view| view.axes.retain(|axis| axis.0 != 1));
}

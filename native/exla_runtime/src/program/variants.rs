//! A program as it is compiled for arguments that are [encoded](exla_graph::Encoding).
//!
//! Nx traces with templates, which say nothing of how a tensor is stored. So a variant is made by
//! the first run that needs it, unless the arguments were at hand when the program was compiled.

use std::sync::{Arc, OnceLock};

use exla_graph::rewrite::Log;
use exla_graph::{Encoding, Node, TensorType, ValueId};
use parking_lot::Mutex;
use quick_cache::unsync::Cache;

use super::source::{Form, Source};
use crate::error::{Error, Result};
use crate::memory::Tensor;

const CACHED: usize = 8;

pub type Encodings = Vec<Option<Encoding>>;

/// What is made for each list of encodings.
pub struct Variants<T>(OnceLock<Mutex<Cache<Encodings, Cell<T>>>>);

type Cell<T> = Arc<once_cell::sync::OnceCell<Arc<T>>>;

impl<T> Default for Variants<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

fn encodings_of(arguments: &[Tensor]) -> Encodings {
    arguments.iter().map(|x| x.memory.encoded().map(|encoded| encoded.encoding.clone())).collect()
}

impl<T> Variants<T> {
    pub fn get(&self, arguments: &[Tensor]) -> Option<Arc<T>> {
        self.0.get()?.lock().get(&encodings_of(arguments))?.get().cloned()
    }

    pub fn insert(&self, encodings: &Encodings, variant: Arc<T>) {
        self.cache().lock().insert(encodings.clone(), Arc::new(variant.into()));
    }

    fn cache(&self) -> &Mutex<Cache<Encodings, Cell<T>>> {
        self.0.get_or_init(|| Cache::new(CACHED).into())
    }

    /// Callers that need the same variant at once wait for the first of them to make it.
    pub fn get_or_make(
        &self,
        arguments: &[Tensor],
        make: impl FnOnce(&Encodings) -> Result<T>,
    ) -> Result<Arc<T>> {
        let encodings = encodings_of(arguments);
        let mut cache = self.cache().lock();
        let cell = cache.get(&encodings).cloned().unwrap_or_else(|| {
            let cell = Arc::default();
            cache.insert(encodings.clone(), Arc::clone(&cell));
            cell
        });
        drop(cache);
        cell.get_or_try_init(|| make(&encodings).map(Arc::new)).cloned()
    }
}

/// A variant before it is compiled.
pub struct Specialized {
    pub source: Source,
    /// Pairs of a result and the encoded argument that it is. A training step returns its frozen
    /// weights so, and they must stay as they are stored.
    pub passed_on: Vec<(usize, usize)>,
    pub log: Log,
}

impl Source {
    /// Whether it can have variants. Any other program gets the decoded values.
    pub(super) fn has_variants(&self) -> bool {
        matches!(&self.form, Form::Graph { options, .. } if options.sharding.is_none())
    }

    /// Whether it has a variant for arguments with these encodings.
    pub(super) fn accepts(&self, encodings: &[Option<Encoding>]) -> bool {
        let fits = |(encoding, ty): (&Option<Encoding>, &TensorType)| {
            encoding.as_ref().is_none_or(|x| x.value() == ty)
        };
        self.has_variants()
            && encodings.len() == self.parameters.len()
            && encodings.iter().zip(&self.parameters).all(fits)
    }

    pub fn specialize(&self, encodings: &[Option<Encoding>]) -> Result<Specialized> {
        let (Form::Graph { graph, options, disabled_rules }, true) =
            (&self.form, self.has_variants())
        else {
            crate::refuse!("only a graph that is not sharded can take encoded arguments");
        };
        if !self.accepts(encodings) {
            crate::refuse!("the encodings are not those of the program's arguments");
        }
        let (mut log, mut options) = (self.log(), options.clone());
        let mut module =
            exla_graph::passes::encoded::simplified(&graph.get(), options.target, &mut log)?;
        options.aliases.retain(|&(parameter, _)| encodings[parameter].is_none());

        let argument = |id: ValueId| module.main.parameters.iter().position(|&each| each == id);
        let is_aliased = |result| options.aliases.iter().any(|alias| alias.1 == result);
        let passed_on: Vec<_> = (module.main.results.iter().enumerate())
            .filter_map(|(result, &id)| Some((result, argument(id)?)))
            .filter(|&(result, argument)| encodings[argument].is_some() && !is_aliased(result))
            .collect();
        for &(result, _) in &passed_on {
            let filler =
                Node::Constant(TensorType::scalar(exla_graph::ElementType::U8), [0].into());
            module.main.results[result] = module.graph.push(filler, Vec::new())?.start;
        }
        let module = exla_graph::passes::encoded::specialize(&module, encodings, &mut log)?;
        let mut source = Self::of_graph(module, options, disabled_rules.clone())?;
        source.xla_options.clone_from(&self.xla_options);
        Ok(Specialized { source, passed_on, log })
    }
}

/// An index is checked against what is stored, but the caller knows only the value's shape.
pub fn in_callers_terms(mut error: Error, encoded: &[Option<Tensor>]) -> Error {
    if let Error::Kernel(exla_kernels::Error::IndexOutOfBounds { axis, dims, .. }) = &mut error
        && let Some(value) = encoded.iter().flatten().find(|x| x.stored().ty.dims() == &dims[..])
        && let Some(own) = [*axis]
            .into_iter()
            .chain(0..value.ty.rank())
            .find(|&own| value.ty.dims().get(own) == Some(&dims[*axis]))
    {
        (*axis, *dims) = (own, value.ty.dims().into());
    }
    error
}

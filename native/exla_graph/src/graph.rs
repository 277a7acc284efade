//! A program as a flat list of nodes, checked as it is built.

use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::error::list;
use crate::infer::{reduced, windowed};
use crate::limits::MAX_NODES;
use crate::{
    Dims, Effect, ElementType, Error, KernelCall, Op, Result, TensorType, Types, Window, infer,
};

/// Values are numbered in the order in which nodes define them.
pub type ValueId = usize;

/// A function. Its body is whatever nodes its results need and no enclosing function does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Region {
    pub parameters: Vec<ValueId>,
    pub results: Vec<ValueId>,
}

/// An entry of a custom call's configuration.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Attribute {
    Bool(bool),
    Int(i128, ElementType),
    F32(f32),
    F64(f64),
    String(Vec<u8>),
    /// Numbers, each of that type.
    Array(ElementType, Vec<Attribute>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CustomCall {
    pub target: String,
    pub attributes: Vec<(String, Attribute)>,
    pub results: Vec<TensorType>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Node {
    Parameter(TensorType),
    /// Row-major data, or a single element that fills the tensor.
    Constant(TensorType, Arc<[u8]>),
    Op(Op, Option<ElementType>),
    /// Operand: a scalar, which chooses the first region unless it is zero.
    If([Region; 2]),
    /// Operands: the initial state. Regions: the condition and the body, which both take the state.
    While([Region; 2]),
    /// Operands: tensor, scalar initial value. The region takes an element and the accumulator.
    Fold {
        axes: Dims,
        keep_axes: bool,
        reducer: Region,
    },
    WindowFold {
        window: Box<Window>,
        reducer: Region,
    },
    CustomCall(CustomCall),
    /// An op that XLA hands to one of the host's kernels.
    Kernel(KernelCall),
    /// Its one operand, which XLA may not look through when it optimizes.
    Barrier,
    /// Operand: a scalar `s32`, which chooses a region. Any number out of range chooses the last.
    Switch(Vec<Region>),
    /// An effect, and the types of its results.
    Effect(Effect, Vec<TensorType>),
}

impl Node {
    pub fn regions(&self) -> &[Region] {
        match self {
            Self::If(regions) | Self::While(regions) => regions,
            Self::Switch(regions) => regions,
            Self::Fold { reducer, .. } | Self::WindowFold { reducer, .. } => {
                std::slice::from_ref(reducer)
            }
            _ => &[],
        }
    }

    pub(crate) fn regions_mut(&mut self) -> &mut [Region] {
        match self {
            Self::If(regions) | Self::While(regions) => regions,
            Self::Switch(regions) => regions,
            Self::Fold { reducer, .. } | Self::WindowFold { reducer, .. } => {
                std::slice::from_mut(reducer)
            }
            _ => &mut [],
        }
    }

    pub fn is_fold(&self) -> bool {
        matches!(self, Self::Fold { .. } | Self::WindowFold { .. })
    }

    pub fn is_ordered(&self) -> bool {
        matches!(self, Self::Effect(..))
    }
}

/// A node, what it takes, and the values that it defines.
#[derive(Clone)]
pub struct Entry {
    pub node: Node,
    pub operands: Vec<ValueId>,
    pub values: Range<ValueId>,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) entries: Vec<Entry>,
    pub(crate) types: Vec<TensorType>,
    /// For each value, the entry that defines it.
    pub(crate) definitions: Vec<usize>,
}

impl Graph {
    /// An empty graph that can take a little more than `other` has, without growing.
    pub(crate) fn with_room_for(other: &Self) -> Self {
        let [entries, values] = [other.entries.len(), other.types.len()].map(|n| n + n / 4);
        Self {
            entries: Vec::with_capacity(entries),
            types: Vec::with_capacity(values),
            definitions: Vec::with_capacity(values),
        }
    }

    /// Checks a node and adds it. Returns the values that it defines.
    pub fn push(&mut self, node: Node, operands: Vec<ValueId>) -> Result<Range<ValueId>> {
        if self.entries.len() >= MAX_NODES {
            return Err(Error::TooManyNodes);
        }
        let types = self.check(&node, &operands)?;
        let values = self.types.len()..self.types.len() + types.len();
        self.definitions.resize(values.end, self.entries.len());
        self.types.extend(types);
        self.entries.push(Entry { node, operands, values: values.clone() });
        Ok(values)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    pub fn ty(&self, id: ValueId) -> &TensorType {
        &self.types[id]
    }

    /// The position among the entries of the one that defines a value.
    pub fn position(&self, id: ValueId) -> usize {
        self.definitions[id]
    }

    pub fn definition(&self, id: ValueId) -> &Entry {
        &self.entries[self.definitions[id]]
    }

    /// The op that defines a value, and its operands.
    pub fn op_of(&self, id: ValueId) -> Option<(&Op, &[ValueId])> {
        let entry = self.definition(id);
        if let Node::Op(op, _) = &entry.node { Some((op, &entry.operands)) } else { None }
    }

    /// The one element that fills a constant.
    fn filler(&self, id: ValueId) -> Option<&[u8]> {
        let Node::Constant(ty, bytes) = &self.definition(id).node else { return None };
        (bytes.len() * 8 == ty.element().bits()).then_some(bytes)
    }

    /// The integer that fills a constant of an integer type.
    pub fn integer(&self, id: ValueId) -> Option<i128> {
        let (element, mut wide) = (self.ty(id).element(), [0; 16]);
        let bytes = self.filler(id).filter(|_| element.is_integer())?;
        wide[16 - bytes.len()..].copy_from_slice(bytes);
        let spare = 128 - element.bits();
        Some(match element.is_signed() {
            true => i128::from_le_bytes(wide) >> spare,
            false => (u128::from_le_bytes(wide) >> spare) as i128,
        })
    }

    /// The number that fills a constant of an integer type, or a float type of 16 bits or more.
    pub fn number(&self, id: ValueId) -> Option<f64> {
        match self.ty(id).element() {
            ElementType::F16 => Some(f16::from_ne_bytes(self.filler(id)?.try_into().ok()?).into()),
            ElementType::BF16 => {
                Some(bf16::from_ne_bytes(self.filler(id)?.try_into().ok()?).into())
            }
            ElementType::F32 => Some(f32::from_ne_bytes(self.filler(id)?.try_into().ok()?).into()),
            ElementType::F64 => Some(f64::from_ne_bytes(self.filler(id)?.try_into().ok()?)),
            _ => Some(self.integer(id)? as f64),
        }
    }

    pub fn types_of(&self, values: &[ValueId]) -> Result<Vec<TensorType>> {
        Ok(self.borrow_types(values)?.into_iter().cloned().collect())
    }

    fn borrow_types(&self, values: &[ValueId]) -> Result<SmallVec<[&TensorType; 4]>> {
        values.iter().map(|&id| self.types.get(id).ok_or(Error::UnknownValue(id))).collect()
    }

    fn check(&self, node: &Node, operands: &[ValueId]) -> Result<Types> {
        let types = self.borrow_types(operands)?;
        let invalid = |op, cause: &str| Error::Invalid {
            op,
            operands: list(types.iter().take(8)),
            cause: cause.into(),
        };
        let is_scalar = |types: &[&TensorType]| matches!(types, [ty] if ty.rank() == 0);
        match node {
            Node::Parameter(_) | Node::Constant(..) if !operands.is_empty() => {
                Err(invalid("parameter or constant", "it takes no operands"))
            }
            Node::Parameter(ty) => Ok(smallvec![ty.clone()]),
            Node::Constant(ty, _) if ty.count() == 0 => Err(invalid("constant", "it is empty")),
            Node::Constant(ty, bytes) if bytes.len() == ty.element().bits().div_ceil(8) => {
                Ok(smallvec![ty.clone()])
            }
            Node::Constant(ty, bytes) => ty.check_size(bytes.len()).map(|()| smallvec![ty.clone()]),
            Node::Op(op, element) => infer(op, &types, *element),
            Node::Kernel(call) => infer(&call.op, &types, Some(call.element)),
            Node::Barrier if types.len() == 1 => Ok(smallvec![types[0].clone()]),
            Node::Barrier => Err(invalid("barrier", "it takes one operand")),
            Node::Switch(cases)
                if cases.is_empty() || types[..] != [&TensorType::scalar(ElementType::S32)] =>
            {
                Err(invalid("switch", "it takes an s32 scalar, and needs a case"))
            }
            Node::If(_) | Node::Switch(_) => {
                if !is_scalar(&types) {
                    return Err(invalid("branch", "the condition must be one scalar"));
                }
                let results = self.types_of(&node.regions()[0].results)?;
                for branch in node.regions() {
                    self.expect("a branch's parameters", &[], &branch.parameters)?;
                    self.expect("the other branch's results", &results, &branch.results)?;
                }
                Ok(results.into())
            }
            Node::While([condition, body]) => {
                let state = self.types_of(operands)?;
                if !is_scalar(&self.borrow_types(&condition.results)?) {
                    return Err(invalid("loop", "the condition must give one scalar"));
                }
                self.expect("the condition's parameters", &state, &condition.parameters)?;
                self.expect("the loop's parameters", &state, &body.parameters)?;
                self.expect("the loop's results", &state, &body.results)?;
                Ok(state.into())
            }
            Node::Fold { reducer, .. } | Node::WindowFold { reducer, .. } => {
                let result = self.borrow_types(&reducer.results)?;
                if types.len() != 2
                    || types[0].count() == 0
                    || !is_scalar(&types[1..])
                    || !is_scalar(&result)
                {
                    return Err(invalid(
                        "reduce",
                        "it takes a tensor and a scalar, and a reducer of scalars",
                    ));
                }
                let scalar = result[0].clone();
                let element = scalar.element();
                self.expect(
                    "the reducer's parameters",
                    &[scalar.clone(), scalar],
                    &reducer.parameters,
                )?;
                let dims = match node {
                    Node::Fold { axes, keep_axes, .. } => {
                        reduced(types[0].dims(), axes, *keep_axes)
                    }
                    Node::WindowFold { window, .. } => windowed(types[0].dims(), window),
                    _ => unreachable!(),
                };
                Ok(smallvec![TensorType::from_dims(
                    element,
                    dims.map_err(|cause| invalid("reduce", &cause))?,
                )?])
            }
            Node::CustomCall(CustomCall { results, .. }) | Node::Effect(_, results) => {
                match results.is_empty() {
                    true => Err(invalid("custom call", "it needs a result")),
                    false => Ok(results[..].into()),
                }
            }
        }
    }

    fn expect(
        &self,
        what: &'static str,
        expected: &[TensorType],
        values: &[ValueId],
    ) -> Result<()> {
        let actual = self.types_of(values)?;
        if actual == expected {
            Ok(())
        } else {
            Err(Error::Mismatch { what, expected: list(expected), actual: list(actual) })
        }
    }
}

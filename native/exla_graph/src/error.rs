use crate::limits::{MAX_ELEMENTS, MAX_NESTING, MAX_NODES, MAX_RANK};
use crate::{TensorType, ValueId};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("a tensor may have at most {MAX_RANK} axes, got {0}")]
    Rank(usize),
    #[error("a tensor may have at most {MAX_ELEMENTS} elements, got dimensions {0:?}")]
    TooLarge(Vec<usize>),
    #[error("a graph may have at most {MAX_NODES} nodes")]
    TooManyNodes,
    #[error("branches, loops and reducers may nest at most {MAX_NESTING} deep")]
    TooDeep,
    #[error("invalid {op} of ({}): {cause}", list(operands))]
    Invalid { op: &'static str, operands: Vec<TensorType>, cause: String },
    #[error("expected {what} to be ({}), got ({})", list(expected), list(actual))]
    Mismatch { what: &'static str, expected: Vec<TensorType>, actual: Vec<TensorType> },
    #[error("{ty} takes {} bytes, got {actual}", ty.byte_size())]
    ByteSize { ty: TensorType, actual: usize },
    #[error("value {0} is used before it is defined")]
    UnknownValue(ValueId),
    #[error("value {0} must be a parameter of exactly one function")]
    NotAParameter(ValueId),
    #[error("a parameter is used outside the function that it belongs to")]
    EscapedParameter,
    #[error("a reducer may use only its own parameters and constants, and may not call back")]
    ImpureReducer,
    #[error("invalid sharding: {0}")]
    Sharding(String),
    #[error("cannot donate parameter {parameter} to result {result}")]
    Alias { parameter: usize, result: usize },
    #[error("line {line}: {cause}")]
    Syntax { line: usize, cause: String },
}

fn list(types: &[TensorType]) -> String {
    types.iter().map(TensorType::to_string).collect::<Vec<_>>().join(", ")
}

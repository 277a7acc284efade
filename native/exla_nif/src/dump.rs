//! Executables as bytes. `docs/formats.md` specifies the format.

use std::sync::Arc;

use exla_graph::{ElementType, TensorType};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::client::Client;
use crate::error::{Error, Result};
use crate::program::{Program, Source};

const MAGIC: &[u8; 8] = b"EXLAEXE\0";
const VERSION: u32 = 1;

#[derive(Message)]
struct Body {
    #[prost(string, tag = "1")]
    stablehlo: String,
    #[prost(message, repeated, tag = "2")]
    parameters: Vec<Parameter>,
    #[prost(uint64, tag = "3")]
    partitions: u64,
    #[prost(bool, tag = "4")]
    ordered: bool,
    #[prost(bool, tag = "5")]
    short: bool,
    #[prost(string, tag = "6")]
    identity: String,
    #[prost(bytes, tag = "7")]
    code: Vec<u8>,
    #[prost(bool, tag = "8")]
    foreign: bool,
}

#[derive(Message)]
struct Parameter {
    #[prost(string, tag = "1")]
    element: String,
    #[prost(uint64, repeated, tag = "2")]
    dims: Vec<u64>,
    #[prost(uint64, optional, tag = "3")]
    aliased_result: Option<u64>,
}

pub struct Dump {
    pub source: Source,
    identity: String,
    code: Vec<u8>,
}

fn body(source: &Source, identity: &str, code: Vec<u8>) -> Vec<u8> {
    let describe = |ty: &TensorType| Parameter {
        element: ty.element().name().into(),
        dims: ty.dims().iter().map(|&dim| dim as u64).collect(),
        aliased_result: None,
    };
    let mut parameters: Vec<_> = source.parameters.iter().map(describe).collect();
    source.aliases.iter().for_each(|&(parameter, result)| {
        parameters[parameter].aliased_result = Some(result as u64)
    });
    let (stablehlo, partitions) = (source.text.clone(), source.partitions as u64);
    Body {
        stablehlo,
        parameters,
        partitions,
        ordered: source.ordered,
        short: source.short,
        foreign: source.foreign,
        identity: identity.into(),
        code,
    }
    .encode_to_vec()
}

/// A digest of everything that decides what `source` compiles to on `client`.
pub fn key(source: &Source, client: &Client) -> Result<String> {
    Ok(format!("{:x}", Sha256::digest(body(source, client.identity()?, Vec::new()))))
}

pub fn encode(program: &Program) -> Result<Vec<u8>> {
    // Without code, the dump is compiled again when it is loaded.
    let code = program.code().unwrap_or_default();
    let body = body(&program.source, program.client.identity()?, code);
    Ok([MAGIC, &VERSION.to_le_bytes()[..], &Sha256::digest(&body), &body].concat())
}

impl Dump {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let rest =
            bytes.strip_prefix(MAGIC).ok_or(Error::InvalidDump("it does not start like one"))?;
        let rest = rest
            .strip_prefix(&VERSION.to_le_bytes())
            .ok_or(Error::InvalidDump("its version needs a newer EXLA"))?;
        let intact =
            rest.split_at_checked(32).filter(|(digest, body)| **digest == Sha256::digest(body)[..]);
        let (_, body) = intact.ok_or(Error::InvalidDump("it does not match its checksum"))?;
        let body =
            Body::decode(body).map_err(|_| Error::InvalidDump("its fields cannot be read"))?;

        let ty = |parameter: &Parameter| {
            TensorType::new(
                ElementType::from_name(&parameter.element)?,
                parameter.dims.iter().map(|&dim| dim as usize),
            )
            .ok()
        };
        let parameters = body.parameters.iter().map(ty).collect::<Option<_>>();
        let aliases = body
            .parameters
            .iter()
            .enumerate()
            .filter_map(|(index, each)| Some((index, each.aliased_result? as usize)));
        let source = Source {
            parameters: parameters.ok_or(Error::InvalidDump("a parameter has an invalid type"))?,
            aliases: aliases.collect(),
            text: body.stablehlo,
            partitions: body.partitions.max(1) as usize,
            ordered: body.ordered,
            short: body.short,
            foreign: body.foreign,
        };
        Ok(Self { source, identity: body.identity, code: body.code })
    }

    /// Loads the compiled code, if it was made for this plugin and hardware.
    pub fn load_code(&self, client: &'static Client, source: &Arc<Source>) -> Option<Program> {
        let usable = client.identity().is_ok_and(|identity| identity == self.identity)
            && !self.code.is_empty()
            && source.partitions <= client.usage.len();
        // SAFETY: the checksum shows that the code is intact, and the identity that it suits.
        usable.then(|| unsafe { Program::load(client, source.clone(), &self.code) }.ok())?
    }
}

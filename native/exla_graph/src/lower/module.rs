//! The module and the signature of `main`.

use std::collections::HashSet;

use super::control::Walker;
use super::writer::join;
use super::{LowerOptions, Program, Value, Writer};
use crate::scopes::{self, MAIN};
use crate::{Dims, ElementType, Error, Graph, Region, Result, TensorType, other_axes, pick};

/// How a program's parameters are split over a mesh of devices, numbered in row-major order.
#[derive(Clone, Debug)]
pub struct Sharding {
    pub mesh: Dims,
    /// For each parameter and each of its axes, the mesh axes that split it, outermost first.
    pub parameters: Vec<Vec<Dims>>,
}

impl Sharding {
    pub fn partitions(&self) -> usize {
        self.mesh.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The type of one device's part of a parameter, and the split in XLA's notation.
    fn split(&self, index: usize, ty: &TensorType) -> Result<(TensorType, String)> {
        let invalid = |cause: &str| Error::Sharding(format!("{cause} for argument {index}, {ty}"));
        let axes = self.parameters.get(index).filter(|axes| axes.len() == ty.rank());
        let axes = axes.ok_or_else(|| invalid("expected an entry for each axis"))?;
        let used: Dims = axes.iter().flatten().copied().collect();
        let unused = other_axes(self.mesh.len(), &used);
        if used.len() + unused.len() != self.mesh.len() || self.mesh.contains(&0) {
            return Err(invalid("mesh axes must exist and be used at most once"));
        }
        let size = |axes: &Dims| {
            pick(&self.mesh, axes).iter().fold(1usize, |all, &size| all.saturating_mul(size))
        };
        let tiles: Dims = axes.iter().map(size).collect();
        if ty.dims().iter().zip(&tiles).any(|(dim, tile)| dim % tile != 0) {
            return Err(invalid("the mesh does not divide the shape"));
        }
        let shard = TensorType::new(
            ty.element(),
            ty.dims().iter().zip(&tiles).map(|(dim, tile)| dim / tile),
        )?;
        if size(&used) == 1 {
            return Ok((shard, "{replicated}".into()));
        }
        // The devices are listed in full, since XLA silently drops some shardings in its short form.
        let devices = used.iter().chain(&unused).fold(vec![0], |outer, &axis| {
            let stride: usize = self.mesh[axis + 1..].iter().product();
            outer
                .iter()
                .flat_map(|first| (0..self.mesh[axis]).map(move |i| first + i * stride))
                .collect()
        });
        let notation = format!(
            "{{devices=[{}, {}]{} last_tile_dim_replicate}}",
            join(&tiles),
            size(&unused),
            join(&devices)
        );
        Ok((shard, notation))
    }
}

/// Lowers the part of `graph` that `main` needs.
pub fn lower(graph: &Graph, main: &Region, options: &LowerOptions) -> Result<Program> {
    let scopes = scopes::assign(graph, main)?;
    let (mut parameters, results) =
        (graph.types_of(&main.parameters)?, graph.types_of(&main.results)?);
    let mut attributes = vec![Vec::new(); parameters.len()];
    let mut aliased = HashSet::new();
    for &(parameter, result) in &options.aliases {
        let same = parameters.get(parameter).is_some_and(|ty| results.get(result) == Some(ty));
        if !same || !attributes[parameter].is_empty() || !aliased.insert(result) {
            return Err(Error::Alias { parameter, result });
        }
        attributes[parameter].push(format!("tf.aliasing_output = {result} : i32"));
    }

    let mut writer = Writer::new(options.precision);
    let inputs: Vec<_> =
        parameters.iter().map(|ty| writer.fresh(ty.element(), ty.dims())).collect();
    let ordered = scopes.all[MAIN].ordered;
    let token = ordered.then(|| writer.fresh(ElementType::U64, &[]));
    if let Some(sharding) = &options.sharding {
        if sharding.partitions() > 1024 {
            return Err(Error::Sharding("a mesh may have at most 1024 devices".into()));
        }
        if ordered {
            return Err(Error::Sharding(
                "a sharded program cannot have callbacks or signals".into(),
            ));
        }
        for (index, ty) in parameters.iter_mut().enumerate() {
            let (shard, notation) = sharding.split(index, ty)?;
            attributes[index].push(format!("mhlo.sharding = \"{notation}\""));
            *ty = shard;
        }
    }

    let declare = |(value, attributes): (&Value, &[String])| match attributes {
        [] => format!("{value}: {}", value.ty()),
        _ => format!("{value}: {} {{{}}}", value.ty(), join(attributes)),
    };
    let declared =
        inputs.iter().zip(attributes.iter().map(Vec::as_slice)).chain(token.iter().zip([&[][..]]));
    let result_types =
        results.iter().map(|ty| writer.fresh(ty.element(), ty.dims()).ty().to_string());
    let result_types: Vec<_> = result_types.collect();
    writer.write(format_args!(
        "module @exla {{\n  func.func public @main({}) -> ({}) {{\n",
        join(declared.map(declare)),
        join(&result_types)
    ));

    let arguments: Vec<_> = inputs.iter().map(|x| writer.unpack(x)).collect();
    let mut walker = Walker::new(writer, graph, &scopes);
    walker.token = token;
    let values = walker.body(MAIN, main, &arguments);
    let Walker { mut writer, work, .. } = walker;
    let packed: Vec<_> = values.iter().map(|x| writer.pack(x)).collect();
    writer.emit_into("func.return", &packed.iter().collect::<Vec<_>>(), "", &[]);
    writer.text.push_str("  }\n}\n");

    // XLA copies a parameter that is returned as it is.
    let copied = results.iter().fold(0u64, |sum, ty| sum.saturating_add(ty.byte_size() as u64 / 4));
    Ok(Program {
        text: writer.text,
        // XLA cannot split a custom call over devices.
        host_edits: if options.sharding.is_none() { writer.host_edits } else { Vec::new() },
        parameters,
        ordered,
        work: work.map(|work| work.saturating_add(copied)),
    })
}

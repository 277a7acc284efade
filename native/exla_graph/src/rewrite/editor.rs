//! Copies a program node by node, so that a pass can put something else in any node's place.

use crate::{ElementType, Entry, Graph, Module, Node, Op, Region, Result, TensorType, ValueId};

/// The new graph, while it is being built. It derefs to that graph.
#[derive(Default)]
pub struct Editor {
    graph: Graph,
    /// For each value of the old graph, what stands for it in the new one.
    copies: Vec<ValueId>,
    /// For each value of the new graph, how often the values that it stands for were used.
    uses: Vec<u32>,
    /// The first value after the latest parameter.
    first_local: ValueId,
    /// Why the rule that is being tried has declined.
    pub(super) declined: Option<&'static str>,
}

/// Calls `visit` on each live entry, with its node and operands in terms of the new graph. It must
/// return the values that stand for the entry's own. What it pushes and does not use is harmless.
pub fn rebuild(
    module: &Module,
    mut visit: impl FnMut(&mut Editor, &Entry, Node, Vec<ValueId>) -> Result<Vec<ValueId>>,
) -> Result<Module> {
    let old_uses = module.use_counts();
    let graph = Graph::with_room_for(&module.graph);
    let mut editor = Editor { graph, copies: vec![0; old_uses.len()], ..Editor::default() };
    for entry in module.live() {
        let mut node = entry.node.clone();
        node.regions_mut().iter_mut().for_each(|region| *region = editor.copy_of_region(region));
        let operands = entry.operands.iter().map(|&id| editor.copy_of(id)).collect();
        let values = visit(&mut editor, entry, node, operands)?;
        assert_eq!(values.len(), entry.values.len(), "a pass must keep the number of results");
        for (old, new) in entry.values.clone().zip(values) {
            assert_eq!(module.graph.ty(old), editor.ty(new), "a pass must keep types");
            editor.copies[old] = new;
            editor.uses[new] += old_uses[old];
        }
    }
    let main = editor.copy_of_region(&module.main);
    Ok(editor.finish(main))
}

impl Editor {
    pub fn finish(self, main: Region) -> Module {
        Module { graph: self.graph, main }
    }

    /// What stands for a value of the old graph that has been visited.
    pub fn copy_of(&self, old: ValueId) -> ValueId {
        self.copies[old]
    }

    fn copy_of_region(&self, region: &Region) -> Region {
        let copy = |ids: &[ValueId]| ids.iter().map(|&id| self.copy_of(id)).collect();
        Region { parameters: copy(&region.parameters), results: copy(&region.results) }
    }

    /// How often the program uses a value. One that a rule made on the way to its result counts 0.
    pub fn uses(&self, id: ValueId) -> u32 {
        self.uses[id]
    }

    /// Whether no loop has started since a value was defined. If one has, computing the value again
    /// here might do so in every round.
    pub fn is_local(&self, id: ValueId) -> bool {
        id >= self.first_local
    }

    /// Whether anything else uses one of the `inner` values that `root` is made from. A fusion would
    /// then compute it twice.
    pub fn escapes(&self, root: ValueId, inner: &[ValueId]) -> bool {
        let mut inner = inner.to_vec();
        inner.sort_unstable();
        inner.dedup();
        let uses_inside = |id: ValueId| {
            let operands = inner.iter().flat_map(|&user| &self.definition(user).operands);
            operands.filter(|&&operand| operand == id).count()
        };
        inner.iter().any(|&id| id != root && self.uses(id) as usize > uses_inside(id))
    }

    /// What a rule returns to leave its match alone, and say why.
    pub fn decline<T>(&mut self, reason: &'static str) -> Result<Option<T>> {
        self.declined = Some(reason);
        Ok(None)
    }

    pub fn push(&mut self, node: Node, operands: Vec<ValueId>) -> Result<Vec<ValueId>> {
        let is_parameter = matches!(node, Node::Parameter(_));
        let values = self.graph.push(node, operands)?;
        if is_parameter {
            self.first_local = values.end;
        }
        self.uses.resize(values.end, 0);
        Ok(values.collect())
    }

    /// Adds an op with one result, of the type that its operands suggest.
    pub fn op(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        Ok(self.push(Node::Op(op, None), operands.into())?[0])
    }

    pub fn op_as(&mut self, op: Op, operands: &[ValueId], element: ElementType) -> Result<ValueId> {
        Ok(self.push(Node::Op(op, Some(element)), operands.into())?[0])
    }

    /// Adds a scalar `s64`.
    pub fn integer(&mut self, number: i64) -> Result<ValueId> {
        let ty = TensorType::scalar(ElementType::S64);
        Ok(self.push(Node::Constant(ty, number.to_ne_bytes().into()), Vec::new())?[0])
    }
}

impl std::ops::Deref for Editor {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

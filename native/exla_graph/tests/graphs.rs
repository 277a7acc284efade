//! Inference, rewriting and printing.

use exla_graph::ElementType::{self, F32, S32, U8};
use exla_graph::rewrite::{self, Log, Pattern, Rule};
use exla_graph::{
    Binary, Dims, Graph, Interface, Module, Node, Op, Options, Padding, Reducer, Region,
    TensorType, Unary, infer, stablehlo,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

fn ty(element: ElementType, dims: &[usize]) -> TensorType {
    TensorType::new(element, dims.iter().copied()).unwrap()
}

fn dims() -> impl Strategy<Value = Vec<usize>> {
    vec(1..5usize, 0..4)
}

/// Ops with attributes that are mostly wrong, some of them huge.
fn any_op() -> impl Strategy<Value = Op> {
    let number = || prop_oneof![4 => 0..5usize, 1 => Just(usize::MAX), 1 => Just(1 << 41)];
    let list = move || vec(number(), 0..4).prop_map(Dims::from_vec);
    let edge = || prop_oneof![4 => -4..4i64, 1 => Just(i64::MIN), 1 => Just(i64::MAX)];
    let padding = (edge(), edge(), number()).prop_map(|(low, high, interior)| Padding {
        low,
        high,
        interior,
    });
    prop_oneof![
        select(Unary::ALL).prop_map(Op::Unary),
        select(Binary::ALL).prop_map(Op::Binary),
        list().prop_map(|dims| Op::Reshape { dims }),
        list().prop_map(|axes| Op::Transpose { axes }),
        (list(), list()).prop_map(|(dims, axes)| Op::Broadcast { dims, axes }),
        (list(), list()).prop_map(|(lengths, strides)| Op::Slice { lengths, strides }),
        (select(Reducer::ALL), list()).prop_map(|(reducer, axes)| Op::Reduce {
            reducer,
            axes,
            keep_axes: false
        }),
        vec(padding, 0..3).prop_map(|padding| Op::Pad { padding }),
        number().prop_map(|axis| Op::Concatenate { axis }),
        number().prop_map(|k| Op::TopK { k }),
    ]
}

proptest! {
    #[test]
    fn promotion_is_symmetric_and_never_lowers_the_class(a in select(ElementType::ALL), b in select(ElementType::ALL)) {
        prop_assume!([a, b].iter().any(|ty| ty.bits() != 8 || !ty.is_float()));
        prop_assert_eq!(a.merge(b), b.merge(a));
        prop_assert_eq!(a.merge(b).class(), a.class().max(b.class()));
    }

    #[test]
    fn broadcasting_takes_the_larger_of_each_axis_or_fails(left in dims(), right in dims()) {
        let at = |dims: &[usize], back: usize| dims.iter().rev().nth(back).copied().unwrap_or(1);
        let pairs: Vec<_> = (0..left.len().max(right.len())).rev().map(|back| (at(&left, back), at(&right, back))).collect();
        let expected = pairs.iter().map(|&(a, b)| (a == b || a.min(b) == 1).then_some(a.max(b))).collect::<Option<Vec<_>>>();
        let inferred = infer(&Op::Binary(Binary::Add), &[&ty(F32, &left), &ty(S32, &right)], None);
        prop_assert_eq!(inferred.ok().map(|types| types[0].clone()), expected.map(|dims| ty(F32, &dims)));
    }

    #[test]
    fn any_op_is_refused_by_name_or_prints_with_its_inferred_type(
        op in any_op(),
        operands in vec((select(ElementType::ALL), dims()), 1..3),
    ) {
        let operands: Vec<_> = operands.iter().map(|(element, dims)| ty(*element, dims)).collect();
        match Module::of_node(Node::Op(op.clone(), None), &operands) {
            Err(exla_graph::Error::Invalid { op: name, .. }) => prop_assert_eq!(name, op.name()),
            Err(error) => prop_assert!(matches!(error, exla_graph::Error::TooLarge(_)), "{error}"),
            Ok(module) => {
                let text = stablehlo::print(&module, &Options::default()).unwrap();
                prop_assert_eq!(exla_graph::parse_signature(text.as_bytes()).unwrap().parameters, operands);
                let dims: String = module.graph.ty(module.main.results[0]).dims().iter().map(|dim| format!("{dim}x")).collect();
                let expected = format!("-> (tensor<{dims}");
                prop_assert!(text.lines().nth(1).unwrap().contains(&expected));

                let again = Module::from_bytes(&module.to_bytes()).unwrap();
                prop_assert_eq!(stablehlo::print(&again, &Options::default()).unwrap(), text);
            }
        }
    }
}

/// `negate(exp(x) * y)`, with the factors either way round, and perhaps with `exp(x)` returned too.
fn negated_product(swapped: bool, returns_power: bool) -> Module {
    let mut graph = Graph::default();
    let mut push = |node, operands: &[usize]| graph.push(node, operands.into()).unwrap().start;
    let [x, y] = [0, 1].map(|_| push(Node::Parameter(ty(F32, &[3])), &[]));
    let power = push(Node::Op(Op::Unary(Unary::Exp), None), &[x]);
    let product = push(
        Node::Op(Op::Binary(Binary::Multiply), None),
        &if swapped { [y, power] } else { [power, y] },
    );
    let negated = push(Node::Op(Op::Unary(Unary::Negate), None), &[product]);
    let results = [negated].into_iter().chain(returns_power.then_some(power)).collect();
    Module { graph, main: Region { parameters: vec![x, y], results } }
}

fn rewritten(module: &Module, other: &'static str, mut log: Log) -> (String, usize) {
    let product = Pattern::binary(
        Binary::Multiply,
        Pattern::unary(Unary::Exp, Pattern::value("x")),
        Pattern::value(other),
    );
    let rule = Rule {
        name: "mark",
        pattern: Pattern::unary(Unary::Negate, product),
        replace: |editor, found| match found.escapes(editor) {
            true => Ok(None),
            false => Ok(Some(vec![editor.op(Op::Unary(Unary::Sin), &[found["x"]])?])),
        },
    };
    let module = rewrite::apply(module, &[rule], &mut log).unwrap();
    (
        stablehlo::print(&module, &Options::default()).unwrap(),
        log.fired.get("mark").copied().unwrap_or(0),
    )
}

#[test]
fn a_pattern_matches_either_order_of_a_commutative_op_and_what_it_replaces_goes() {
    for swapped in [false, true] {
        let (text, fired) = rewritten(&negated_product(swapped, false), "y", Log::default());
        assert!(
            fired == 1 && text.contains("\"stablehlo.sine\"(%0)") && !text.contains("exponential"),
            "{text}"
        );
    }
}

#[test]
fn a_rule_stays_out_if_a_value_escapes_a_name_is_two_values_or_it_is_disabled() {
    assert_eq!(rewritten(&negated_product(false, true), "y", Log::default()).1, 0);
    assert_eq!(rewritten(&negated_product(false, false), "x", Log::default()).1, 0);
    assert_eq!(
        rewritten(&negated_product(false, false), "y", Log::without(vec!["mark".into()])).1,
        0
    );
}

#[test]
fn work_that_only_one_branch_needs_is_printed_inside_it() {
    let mut graph = Graph::default();
    let mut push = |node, operands: &[usize]| graph.push(node, operands.into()).unwrap().start;
    let (flag, x) =
        (push(Node::Parameter(ty(U8, &[])), &[]), push(Node::Parameter(ty(F32, &[])), &[]));
    let sine = push(Node::Op(Op::Unary(Unary::Sin), None), &[x]);
    let regions = [sine, x].map(|result| Region { parameters: Vec::new(), results: vec![result] });
    let results = vec![push(Node::If(regions), &[flag])];
    let module = Module { graph, main: Region { parameters: vec![flag, x], results } };
    let text = stablehlo::print(&module, &Options::default()).unwrap();
    assert!(text.find("stablehlo.case").unwrap() < text.find("stablehlo.sine").unwrap(), "{text}");
}

#[test]
fn an_alias_needs_a_result_of_the_parameters_type() {
    let module = Module::of_node(Node::Op(Op::Convert, Some(S32)), &[ty(F32, &[2])]).unwrap();
    let refused = Interface::of(&module, &Options { aliases: vec![(0, 0)], ..Options::default() });
    assert_eq!(refused.err().unwrap().to_string(), "cannot donate parameter 0 to result 0");
}

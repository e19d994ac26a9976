//! Asks a device whether it has a layer's expert operations, with their real parameters.

use berth_ggml::{Device, Tensor, sys};

use crate::arena::Arena;
use crate::program::{FfnProgram, NodeOp, Operand};
use crate::weights::ExpertLayout;

/// The first operation that `device` lacks, in words.
pub(crate) fn refusal(
    program: &FfnProgram,
    layout: &ExpertLayout,
    device: Device,
) -> Option<String> {
    program.nodes.iter().find_map(|node| {
        let NodeOp::Compute {
            op,
            parameters,
            operands,
        } = &node.op
        else {
            return None;
        };
        let arena = Arena::new(operands.len() + 1);
        let row = |width| arena.tensor(sys::GGML_TYPE_F32, [width, 1, 1]);
        let source = |operand: &Operand| match *operand {
            Operand::Input => row(program.input_width),
            Operand::Ids => arena.tensor(sys::GGML_TYPE_I32, [1, 1, 1]),
            Operand::Weight(it) => {
                arena.tensor(layout.tensors[it].kind, layout.tensors[it].shape(1))
            }
            Operand::Node(it) => row(program.nodes[it].width),
        };
        let sources: Vec<Tensor> = operands.iter().map(source).collect();
        let probe = arena.node(*op, parameters, [node.width, 1, 1], &sources);
        (!device.supports(probe)).then(|| match operands[0] {
            Operand::Weight(it) => {
                // SAFETY: ggml returns a static C string for a type that it has loaded.
                let kind =
                    unsafe { std::ffi::CStr::from_ptr(sys::ggml_type_name(sources[0].kind())) };
                let asks_more = parameters.iter().any(|&parameter| parameter != 0);
                let precision = if asks_more {
                    ", at the precision that the model asks for"
                } else {
                    ""
                };
                let (role, kind) = (&layout.tensors[it].role, kind.to_string_lossy());
                format!("the product by {role} of type {kind}{precision}")
            }
            _ => probe.operation_name(),
        })
    })
}

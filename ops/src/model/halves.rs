//! The two calls that a fused one stands for: its matmul alone, and its communication alone.

use crate::{Matrix, Operand, Pattern, Problem, Routing};

/// One rank's products, as a problem for a group of one.
pub fn matmul(problem: &Problem) -> Option<Problem> {
    let operand = |operand| problem.operands[operand as usize];
    let (a, b, out) = (operand(Operand::A)?, operand(Operand::B)?, operand(Operand::Out)?);
    let (rows, cols) = match problem.pattern {
        Pattern::AllGather => (out.rows, a.cols),
        Pattern::AllToAllMatmul => (out.rows, b.rows),
        Pattern::RoutedMatmul => (out.rows, a.cols),
        _ => (a.rows, a.cols),
    };
    let (a, out) = (Some(Matrix { rows, cols, ..a }), Some(Matrix { rows, cols: b.cols, ..out }));
    let Some(Routing { experts, .. }) = &problem.routing else {
        return Some(Problem::new(Pattern::AllReduce { average: false }, &[a, Some(b), None, out]));
    };
    let nobody = vec![Vec::new()];
    let routing = Routing { sends: nobody.clone(), receives: nobody, experts: experts.clone() };
    let nothing = out.map(|out| Matrix { rows: 0, ..out });
    let alone = Problem::new(Pattern::MatmulRouted, &[a, Some(b), None, nothing, out]);
    Some(Problem { routing: Some(routing), ..alone })
}

/// The collective that moves the same data.
pub fn communication(problem: &Problem) -> Problem {
    let operand = |operand| problem.operands[operand as usize];
    let (Some(a), Some(_), Some(out)) =
        (operand(Operand::A), operand(Operand::B), operand(Operand::Out))
    else {
        return problem.clone();
    };
    let moved = |pattern, x, arrivals| Problem::new(pattern, &[x, None, None, None, arrivals]);
    match problem.pattern {
        Pattern::AllGather => {
            moved(Pattern::AllGather, Some(a), Some(Matrix { rows: out.rows, ..a }))
        }
        Pattern::AllToAllMatmul => moved(Pattern::AllToAll, Some(a), Some(a)),
        Pattern::MatmulAllToAll => moved(Pattern::AllToAll, Some(out), Some(out)),
        Pattern::RoutedMatmul | Pattern::MatmulRouted => {
            let mut idle = problem.clone();
            idle.routing.iter_mut().for_each(|routing| routing.experts.clear());
            idle
        }
        sum => Problem::new(sum, &[Some(Matrix { rows: a.rows, ..out }), None, None, Some(out)]),
    }
}

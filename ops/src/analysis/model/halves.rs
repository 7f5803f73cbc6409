//! The two calls that a fused one stands for: its matmul alone, and its communication alone.

use crate::{Matrix, Operand, Pattern, Problem, Routing};

/// One rank's products, as a problem for a group of one.
pub fn matmul(problem: &Problem) -> Option<Problem> {
    let (a, b, out) = product(problem)?;
    let (rows, cols) = match problem.pattern {
        Pattern::AllGather | Pattern::RoutedMatmul => (out.rows, a.cols),
        Pattern::AllToAllMatmul => (out.rows, b.rows),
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
    let Some((a, _, out)) = product(problem) else { return problem.clone() };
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
        Pattern::AllToAll | Pattern::Shuffle => problem.clone(),
        sum @ (Pattern::ReduceScatter { .. } | Pattern::AllReduce { .. }) => {
            Problem::new(sum, &[Some(Matrix { rows: a.rows, ..out }), None, None, Some(out)])
        }
    }
}

/// The factors and the result, if the call multiplies.
fn product(problem: &Problem) -> Option<(Matrix, Matrix, Matrix)> {
    let [a, b, out] = [Operand::A, Operand::B, Operand::Out].map(|role| problem.operand(role));
    Some((a?, b?, out?))
}

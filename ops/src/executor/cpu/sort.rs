//! Makes a rank's tables from every rank's top-k choices. `kernels/ascend/device/sort.h` does the same.

use shmem_symm::Error;

use crate::ir::{Direction, MAX_PHASES, Table, Tables, TopK};

/// Fills `words` for `rank`. If the choices are not valid, every list is left empty.
pub fn sort(choices: &[i32], layout: Tables, rank: usize, words: &mut [i32]) -> Result<(), Error> {
    let mut rest = words;
    let tables = Table::ALL.map(|table| {
        rest.split_off_mut(..layout.span(table).len).expect("the operand has room for the tables")
    });
    let [slot_counts, token_counts, slots, new_tokens, tokens, rows, groups, totals, order, marks] =
        tables;
    for table in [&mut *slot_counts, token_counts, groups, totals] {
        table.fill(0);
    }
    let TopK { ranks, experts, k, .. } = layout.top_k;
    check(choices, layout.top_k, marks)?;

    let (list_slots, phases) = (layout.list_slots(), layout.phases);
    for (direction, peer) in [Direction::Incoming, Direction::Outgoing]
        .into_iter()
        .flat_map(|direction| (0..ranks).map(move |peer| (direction, peer)))
    {
        let (from, to) = if direction == Direction::Incoming { (peer, rank) } else { (rank, peer) };
        let cuts = order_pair(ids_of(choices, layout.top_k, from), to, layout, order, marks);
        marks[..layout.top_k.tokens].fill(0);
        for phase in 0..phases {
            let Some(share) = layout.share(phase, peer == rank) else { continue };
            let (list, own) =
                (layout.list(direction, peer, phase), &order[cuts[share]..cuts[share + 1]]);
            slot_counts[list] = own.len() as i32;
            slots[list * list_slots..][..own.len()].copy_from_slice(own);
            for token in own.iter().map(|&slot| slot as usize / k) {
                if std::mem::replace(&mut marks[token], 1) == 0 {
                    new_tokens[list * list_slots + token_counts[list] as usize] = token as i32;
                    token_counts[list] += 1;
                }
            }
        }
    }

    for (phase, groups) in groups.chunks_mut(experts + 1).enumerate() {
        let arrivals = (0..ranks).flat_map(|peer| {
            let (list, ids) = (
                layout.list(Direction::Incoming, peer, phase),
                ids_of(choices, layout.top_k, peer),
            );
            let (entries, slots) =
                ((list * list_slots..).take(slot_counts[list] as usize), &*slots);
            entries.map(move |at| (at, ids[slots[at] as usize] as usize - rank * experts))
        });
        arrivals.clone().for_each(|(_, expert)| groups[expert + 1] += 1);
        for expert in 0..experts {
            totals[2 * expert] += groups[expert + 1];
            groups[expert + 1] += groups[expert];
        }
        marks[..experts].copy_from_slice(&groups[..experts]);
        for (at, expert) in arrivals {
            (tokens[at], rows[at]) = (slots[at] / k as i32, marks[expert]);
            marks[expert] += 1;
        }
    }
    Ok(())
}

fn ids_of(choices: &[i32], top_k: TopK, rank: usize) -> &[i32] {
    &choices[rank * top_k.choice_words() + 1..][..top_k.tokens * top_k.k]
}

/// Finds the first thing that is wrong on any rank, so that all ranks find the same.
fn check(choices: &[i32], top_k: TopK, marks: &mut [i32]) -> Result<(), Error> {
    let TopK { ranks, experts, tokens, k, pair_slots } = top_k;
    let (total, mut arrivals) = (ranks * experts, vec![0; ranks]);
    marks[..total].fill(-1);
    for rank in 0..ranks {
        let (refuse, mut sent) = (|reason| Err(Error::Refused { rank, reason }), vec![0; ranks]);
        for (slot, &id) in
            ids_of(choices, top_k, rank).iter().enumerate().filter(|own| *own.1 != -1)
        {
            let (token, j) = (slot / k, slot % k);
            let Some(mark) = marks[..total].get_mut(id as usize) else {
                let beyond = if id == i32::MAX || id == i32::MIN { " or beyond" } else { "" };
                return refuse(format!(
                    "expert_ids[{token}, {j}] is {id}{beyond}, but must be -1 or in 0..={}",
                    total - 1
                ));
            };
            let stamp = (rank * tokens + token) as i32;
            if std::mem::replace(mark, stamp) == stamp {
                return refuse(format!(
                    "expert_ids[{token}, {j}] is {id} again, but a token must not name an expert twice"
                ));
            }
            sent[id as usize / experts] += 1;
        }
        if sent.iter().any(|&slots| slots > pair_slots) {
            return refuse("expert_ids changed during the call".into());
        }
        arrivals.iter_mut().zip(sent).for_each(|(sum, slots)| *sum += slots);
    }
    let room = |rank: usize| choices[rank * top_k.choice_words()];
    match (0..ranks).find(|&rank| arrivals[rank] as i32 > room(rank)) {
        Some(rank) => {
            let reason = format!(
                "it has {} rows, but {} tokens chose its experts",
                room(rank),
                arrivals[rank]
            );
            Err(Error::Refused { rank, reason })
        }
        None => Ok(()),
    }
}

/// Fills `order` with the slots of `ids` for the experts of `to`. Returns where each share starts.
fn order_pair(
    ids: &[i32],
    to: usize,
    layout: Tables,
    order: &mut [i32],
    marks: &mut [i32],
) -> [usize; MAX_PHASES + 1] {
    let experts = layout.top_k.experts;
    let starts = &mut marks[..experts];
    let local = |(slot, &id): (usize, &i32)| {
        Some((slot, (id as usize).checked_sub(to * experts).filter(|&own| own < experts)?))
    };
    starts.fill(0);
    ids.iter().enumerate().filter_map(local).for_each(|(_, expert)| starts[expert] += 1);
    let count = starts.iter_mut().fold(0, |sum, own| sum + std::mem::replace(own, sum)) as usize;

    let share = count.div_ceil(layout.shares()).max(layout.least_share());
    let mut cuts = [count; MAX_PHASES + 1];
    for (index, cut) in cuts[..layout.shares()].iter_mut().enumerate() {
        let even = count.min(index * share);
        let edges = starts.iter().map(|&start| start as usize).chain([count]);
        let nearest = edges.min_by_key(|edge| edge.abs_diff(even)).expect("there is an expert");
        *cut = if nearest.abs_diff(even) <= share / 2 { nearest } else { even };
    }
    for (slot, expert) in ids.iter().enumerate().filter_map(local) {
        order[starts[expert] as usize] = slot as i32;
        starts[expert] += 1;
    }
    cuts
}

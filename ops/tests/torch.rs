//! Every operator on `tch` tensors, with threads as ranks, against torch's own arithmetic.

use std::time::Duration;

use shmem_ops::torch::ReduceOp::{Avg, Sum};
use shmem_ops::torch::{Error, FolderStore, GatedExperts, Gather, Group, Product, Result, Store};
use tch::{Device, Kind, Tensor};

/// Both ranks' matrices of small integers.
fn both(rows: i64, cols: i64) -> [Tensor; 2] {
    let all = Tensor::arange(2 * rows * cols, (Kind::Float, Device::Cpu));
    let all = (&all * &all).remainder(11) - 5.0_f64;
    [0, 1].map(|rank| all.view([2, cols, rows]).get(rank).tr())
}

fn on_two_ranks(body: impl Fn(&mut Group, usize) + Sync) {
    let folder = tempfile::tempdir().unwrap();
    let (store, body) = (&FolderStore(folder.path().into()), &body);
    let connect = move |rank| Group::connect(store, rank, 2, Duration::from_secs(60)).unwrap();
    std::thread::scope(|scope| {
        for rank in 0..2 {
            scope.spawn(move || body(&mut connect(rank), rank));
        }
    });
}

#[test]
fn dense_operators_and_collectives() {
    on_two_ranks(|group, me| {
        let (a, b) = (both(4, 6), both(6, 8));
        let (product, half) = (Product::new(&a[me], &b[me]), |x: Tensor| x.chunk(2, 0).remove(me));
        let (rows, total) = (Tensor::cat(&a, 0), || a[0].mm(&b[0]) + a[1].mm(&b[1]));
        let [out, gathered] = group.allgather_matmul(product, Gather::A(0), true).unwrap();
        assert_eq!((out, &gathered), (rows.mm(&b[me]), &rows));
        let [out, _] = group.allgather_matmul(product, Gather::B, false).unwrap();
        assert_eq!(out, a[me].mm(&Tensor::cat(&b, 1)));
        assert_eq!(group.matmul_reduce_scatter(product, 0, Sum).unwrap(), half(total()));
        assert_eq!(group.matmul_allreduce(product, Avg).unwrap(), total() / 2);

        let [a8, b8] = [&a[me], &b[me]].map(|x| x.to_kind(Kind::Int8));
        let (bias, [two, four]) = (b[0].get(0), [2.0_f32, 4.0].map(Tensor::from));
        let (a_scale, b_scale, out_kind) = (Some(&two), Some(&four), Some(Kind::Float));
        let int8 =
            Product { a_scale, b_scale, out_kind, bias: Some(&bias), ..Product::new(&a8, &b8) };
        assert_eq!(group.matmul_allreduce(int8, Sum).unwrap(), total() * 8 + &bias);

        assert_eq!(group.all_gather(&a[me], 1).unwrap(), Tensor::cat(&a, 1));
        assert_eq!(group.reduce_scatter(&a[me], 0, Sum).unwrap(), half(&a[0] + &a[1]));
        assert_eq!(group.all_reduce(&a[me], Sum).unwrap(), &a[0] + &a[1]);
    });
}

#[test]
fn exchanges() {
    on_two_ranks(|group, me| {
        let (a, b, tall) = (both(4, 6), both(6, 8), both(12, 3));
        let arrivals = a.each_ref().map(|x| x.chunk(2, 0).remove(me));
        let stacked = Tensor::cat(&arrivals, 0);
        assert_eq!(group.all_to_all(&a[me]).unwrap(), stacked);
        let [out, _] = group.alltoall_matmul(&a[me], &tall[me], None).unwrap();
        assert_eq!(out, Tensor::cat(&arrivals, 1).mm(&tall[me]));
        let blocks = [0, 1].map(|rank| a[rank].mm(&b[rank]).chunk(2, 1).remove(me));
        assert_eq!(group.matmul_alltoall(&a[me], &b[me], None).unwrap(), Tensor::cat(&blocks, 0));

        let (expert, counts) = (b[me].unsqueeze(0), &[2, 2]);
        let [out, rows] = group.alltoallv_grouped_matmul(&a[me], &expert, counts, counts).unwrap();
        assert_eq!(out, stacked.mm(&b[me]));
        let back = [0, 1].map(|rank| a[me].chunk(2, 0)[rank].mm(&b[rank]));
        let out = group.grouped_matmul_alltoallv(&rows, &expert, counts, counts).unwrap();
        assert_eq!(out, Tensor::cat(&back, 0));

        let (mut keys, mut values) = (a[me].copy(), -&a[me]);
        group.kv_shuffle(&mut keys, &mut values, &[[1, 0], [0, 1]], &[1], &[3]).unwrap();
        let expected = a[0].get([3, 1][me]);
        assert_eq!((-&expected, expected), (values.get(3), keys.get(3)));
    });
}

#[test]
fn top_k_experts() {
    on_two_ranks(|group, me| {
        // Each rank has one expert, which every token chooses. Column `e` weighs expert `e`.
        let (x, weights, gate_up, down) = (both(3, 4), both(3, 2), both(4, 10), both(5, 4));
        let ids = Tensor::from_slice(&[0_i64, 1]).repeat([3, 1]);
        let weighted = |terms: [Tensor; 2]| {
            &terms[0] * weights[me].narrow(1, 0, 1) + &terms[1] * weights[me].narrow(1, 1, 1)
        };
        let expert = |rank: usize| {
            let halves = x[me].mm(&gate_up[rank]).chunk(2, 1);
            (halves[0].relu() * &halves[1]).mm(&down[rank])
        };
        let (own_gate_up, own_down) = (gate_up[me].unsqueeze(0), down[me].unsqueeze(0));
        let experts = GatedExperts {
            gate_up: &own_gate_up,
            down: &own_down,
            gate_up_scale: None,
            down_scale: None,
            activation: "relu",
        };
        // Without a bound, the ranks first compare their sizes.
        for max_tokens in [0, 3] {
            let [rows, counts, handle] = group.moe_dispatch(&x[me], &ids, 2, max_tokens).unwrap();
            assert_eq!((&rows, counts), (&Tensor::cat(&x, 0), Tensor::from_slice(&[6_i64])));
            let out = group.moe_combine(&(rows * (me as i64 + 1)), &weights[me], &handle).unwrap();
            assert_eq!(out, weighted([x[me].copy(), &x[me] * 2]));
            let out = group.moe_ffn(&x[me], &ids, &weights[me], experts, max_tokens).unwrap();
            assert_eq!(out, weighted([0, 1].map(expert)));
        }
    });
}

#[test]
fn a_refusal_reaches_both_ranks_and_the_group_goes_on() {
    on_two_ranks(|group, me| {
        let x = [Tensor::from(1.0_f32), Tensor::new()];
        let error = group.all_reduce(&x[me], Sum).unwrap_err();
        assert_eq!(matches!(error, Error::Refused(_)), me == 1);
        assert!(error.to_string().contains("x is undefined"), "{error}");
        assert_eq!(group.all_reduce(&x[0], Sum).unwrap(), Tensor::from(2.0_f32));
    });
}

/// The tests above call every operator as released. This one compiles only while the rest is too.
#[test]
fn the_released_interface_stands() {
    struct Broken;
    impl Store for Broken {
        fn set(&self, _: &str, _: &[u8]) -> shmem_symm::Result<()> {
            Err(shmem_symm::Error::Store("it is down".into()))
        }
        fn get(&self, _: &str) -> shmem_symm::Result<Option<Vec<u8>>> {
            Ok(None)
        }
    }
    let connect: fn(&dyn Store, usize, usize, Duration) -> Result<Group> = Group::connect;
    let kind = |rank| match connect(&Broken, rank, 2, Duration::from_secs(1)).err().unwrap() {
        Error::Refused(refusal) => refusal.0,
        Error::Team(error) => error.to_string(),
        Error::Apart(reason) => reason,
    };
    assert!(kind(2).starts_with("rank is 2") && kind(0).ends_with("it is down"));

    on_two_ranks(|group, me| {
        assert_eq!((group.rank(), group.size(), group.barrier()), (me, 2, Ok(())));
        let x = Tensor::from(1.0_f32);
        let Product { a: _, b: _, bias, a_scale, b_scale, comm_turn, out_kind } =
            Product::new(&x, &x);
        assert!(bias.or(a_scale).or(b_scale).is_none() && (comm_turn, out_kind) == (0, None));
        // A new variant would break a program that matches on these.
        let (Sum | Avg, Gather::A(_) | Gather::B) = (Sum, Gather::B);
    });
}

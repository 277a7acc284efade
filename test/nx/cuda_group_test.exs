defmodule EXLA.CudaGroupTest do
  # Collectives in programs on GPUs. `Cuda.gpu_peer/0` is on a test double, except under `make test-gpu`.
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers
  import Peer, only: [on: 2, on: 3]

  alias EXLA.Group
  alias EXLA.Test.Cuda

  defp join(peers, name \\ unique_name()) do
    for {peer, rank} <- Enum.with_index(peers), do: join(peer, name, rank, length(peers))
  end

  defp join(peer, name, rank, size) do
    on Cuda.with_nx(peer), name: name, rank: rank, size: size do
      group = Group.join(name, rank: rank, size: size, timeout: 120_000)

      calls = fn x ->
        reduced = for op <- [:sum, :mean, :min, :max], do: Group.all_reduce(group, x, op: op)
        x = Group.barrier(group, after: x)
        List.to_tuple(reduced ++ [Group.all_gather(group, x), Group.broadcast(group, x, root: 1)])
      end

      # Some tensors are shorter than the group, and none divides evenly.
      given = fn count ->
        for {type, count} <- [f32: count, bf16: 1001, s8: 1, f64: 2], into: %{} do
          x = Nx.iota({count}, backend: {EXLA.Backend, client: :host})
          {type, x |> Nx.add(1000 * rank) |> Nx.sin() |> Nx.multiply(100) |> Nx.as_type(type)}
        end
      end

      bits = &for(x <- Nx.Defn.Composite.flatten_list([&1]), do: {x.shape, Nx.to_binary(x)})
      :ok
    end

    peer
  end

  defp each(peers, fun),
    do: peers |> Enum.map(&Task.async(fn -> fun.(&1) end)) |> Task.await_many(:infinity)

  defp compiled(peer, count, options \\ []) do
    on peer, count: count, options: options do
      :erlang.md5(:erlang.term_to_binary(bits.(EXLA.jit_apply(calls, [given.(count)], options))))
    end
  end

  defp eager(peer, count),
    do:
      on(peer, [count: count],
        do: :erlang.md5(:erlang.term_to_binary(bits.(calls.(given.(count)))))
      )

  defp sum(peer, count) do
    on peer, count: count do
      total = &Nx.reduce_max(Group.all_reduce(group, Nx.broadcast(&1, {count})))
      Nx.to_number(EXLA.jit_apply(total, [group.rank + 1]))
    end
  rescue
    error in EXLA.Error -> error.reason
    error in ArgumentError -> error.message
  end

  @tag gpu_stage: :sharing
  test "every rank gets the bits that the host gives, as its tensors grow" do
    peers = join(for _ <- 1..3, do: Cuda.gpu_peer())

    for count <- [7, 600_001] do
      [expected] = Enum.uniq(each(peers, &eager(&1, count)))
      assert each(peers, &compiled(&1, count)) == List.duplicate(expected, 3)
    end
  end

  test "no tensor passes through the host, on one GPU or two, and memory is opened once" do
    peers = join(for visible <- ["0,1", "0,1", "1,0"], do: Cuda.double_peer(visible: visible))
    for _ <- 1..3, do: assert(each(peers, &sum(&1, 5000)) == [6, 6, 6])

    for peer <- peers do
      assert Cuda.largest_host_copy(peer) < 100
      assert {Cuda.calls(peer, :cuMemCreate), Cuda.calls(peer, :cuMemMap)} == {1, 3}
      on(peer, do: Group.leave(group))
      eventually(fn -> Cuda.owed(peer) == [] end)
    end
  end

  test "an eager call on tensors of a GPU stays there too" do
    peers = join([Cuda.double_peer(), Cuda.double_peer()])

    total = fn peer ->
      on peer do
        {sum, mean} = {Group.all_reduce(group, {Nx.iota({5000}), 1}), &Nx.to_number(Nx.mean(&1))}

        {mean.(elem(sum, 0)), mean.(elem(sum, 1)),
         mean.(Group.all_gather(group, Nx.iota({5000})))}
      end
    end

    assert each(peers, total) == List.duplicate({4999.0, 2.0, 2499.5}, 2)
    for peer <- peers, do: assert(Cuda.largest_host_copy(peer) < 100)
  end

  @tag gpu_stage: :sharing
  test "ranks that are processes of one node share a GPU" do
    sums =
      on Cuda.with_nx(Cuda.gpu_peer()), name: unique_name() do
        rank = fn rank ->
          group = Group.join(name, rank: rank, size: 2, timeout: 30_000)
          sums = for n <- 1..3, do: Nx.to_list(Group.all_reduce(group, Nx.add(Nx.iota({2}), n)))
          Group.barrier(group) && sums
        end

        Task.await_many(for(n <- 0..1, do: Task.async(fn -> rank.(n) end)), :infinity)
      end

    assert sums == List.duplicate([[2, 4], [4, 6], [6, 8]], 2)
  end

  test "ranks that cannot reach each other's GPUs go through the host, to the same bits" do
    for {double, options} <- [
          {[visible: "1"], []},
          {[without: :descriptors], []},
          {[], [client: :host]}
        ] do
      [first, _] = peers = join([Cuda.double_peer(double), Cuda.double_peer()])
      [expected] = Enum.uniq(each(peers, &eager(&1, 20_001)))
      run = &compiled(&1, 20_001, if(&1 == first, do: options, else: []))
      for _ <- 1..2, do: assert(each(peers, run) == [expected, expected])
    end
  end

  @tag gpu_stage: :sharing
  test "ranks that disagree raise the same, a killed one is down, and its replacement goes on" do
    name = unique_name()
    [first, second] = peers = join(for(_ <- 1..2, do: Cuda.gpu_peer()), name)
    [message] = Enum.uniq(each(peers, &sum(&1, if(&1 == first, do: 5, else: 6))))
    assert message =~ "rank 0 gave s32[5] as tensor 0, but rank 1 gave s32[6]"
    assert each(peers, &sum(&1, 5)) == [3, 3]

    Peer.kill(second)
    assert sum(first, 5) == :peer_down
    assert each([first, join(Cuda.gpu_peer(), name, 1, 2)], &sum(&1, 5)) == [3, 3]
  end
end

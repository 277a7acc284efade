defmodule EXLA.RepeatedTest do
  # A large broadcast along leading axes is written out only when something reads all of it.
  use EXLA.Test.NxCase, async: true

  @rows 4096
  @length 600

  defp row, do: Nx.iota({@length}, type: :f32, backend: {EXLA.Backend, client: :host})
  defp repeated, do: Nx.broadcast(row(), {@rows, @length})
  defp expected, do: :binary.copy(Nx.to_binary(row()), @rows)

  test "slices at vectorized starts need no copy of the signal for each" do
    Nx.default_backend({EXLA.Backend, client: :host})
    # Those copies would take 800 GB.
    {signal, starts} = {Nx.iota({2_000_000}), Nx.multiply(Nx.iota({100_000}), 7)}
    frames = signal |> Nx.slice([Nx.vectorize(starts, :frame)], [3]) |> Nx.devectorize()
    assert Nx.to_flat_list(frames) == for(i <- 0..99_999, j <- 0..2, do: 7 * i + j)
  end

  test "a gather still refuses an index beyond an axis that only repeats" do
    assert Nx.to_flat_list(Nx.gather(repeated(), t([[@rows - 1, 5]]))) == [5.0]
    assert_raise ArgumentError, ~r/4096/, fn -> Nx.gather(repeated(), t([[@rows, 5]])) end
  end

  test "a gather along other axes, or of another shape, reads the whole" do
    assert Nx.to_flat_list(Nx.gather(repeated(), t([[5]]), axes: [1])) ==
             List.duplicate(5.0, @rows)

    pairs = Nx.reshape(repeated(), {div(@rows, 2), 2 * @length})
    assert Nx.to_flat_list(Nx.gather(pairs, t([[9, @length + 5]]))) == [5.0]
  end

  test "it is a tensor like any other to whatever reads it" do
    host = {EXLA.Backend, client: :host}

    readers = [
      & &1,
      &Nx.add(&1, 0),
      &Nx.bitcast(&1, :s32),
      &Nx.backend_copy(&1, host),
      &Nx.backend_copy(&1, {EXLA.Backend, client: :host, shared: true}),
      &Nx.from_pointer(host, Nx.to_pointer(&1, mode: :local), :f32, {@rows, @length}),
      &Nx.from_pointer(host, Nx.to_pointer(&1, mode: :ipc), :f32, {@rows, @length}),
      &EXLA.jit_apply(fn x -> Nx.max(x, 0) end, [&1], client: :host),
      &(&1 |> Nx.broadcast({2, @rows, @length}) |> Nx.reduce_max(axes: [0]))
    ]

    for {read, index} <- Enum.with_index(readers), x = repeated() do
      assert Nx.to_binary(read.(x)) == expected(), "reader #{index}"
      assert Nx.to_binary(x) == expected()
    end
  end

  @tag :xla
  test "XLA and an accelerator read it too" do
    for options <- [[client: :host, engine: :xla], [client: :device]],
        do:
          assert(
            Nx.to_binary(EXLA.jit_apply(&Nx.max(&1, 0), [repeated()], options)) == expected()
          )
  end

  test "it keeps the values that a slot had when it was made" do
    slot = EXLA.Shared.slot(Nx.template({@length}, :f32))
    EXLA.Shared.write(slot, row())
    before = Nx.broadcast(slot, {@rows, @length})
    EXLA.Shared.write(slot, Nx.negate(row()))
    assert Nx.to_binary(before) == expected()
  end
end

defmodule EXLA.CudaCompileTest do
  # `make test-cuda-compile`. The real CUDA plugin compiles our programs for an H100. Nothing runs.
  use ExUnit.Case

  alias EXLA.Graph.Nodes
  alias EXLA.Test.GpuCompiler
  alias EXLA.{Graph, Typespec}

  @moduletag :cuda_plugin
  @moduletag timeout: :infinity

  @types for(kind <- [:s, :u], bits <- [2, 4, 8, 16, 32, 64], do: {kind, bits}) ++
           [pred: 8, f: 8, f8_e4m3fn: 8, f: 16, bf: 16, f: 32, f: 64, c: 64, c: 128]

  # An op names its operands. Each has the type in question, unless it is given here.
  @operands [
    x: {4, 6},
    y: {4, 6},
    square: {4, 4},
    pooled: {2, 3},
    scalar: {},
    image: {1, 2, 5, 5},
    filter: {4, 2, 3, 3},
    start: {{:s, 32}, {}},
    pairs: {{:s, 32}, {4, 2}},
    rows: {{:u, 32}, {4, 1}}
  ]

  unary =
    ~w(exp expm1 log log1p sigmoid cos sin tan cosh sinh tanh acos asin atan acosh asinh atanh sqrt
       rsqrt cbrt erf erfc erf_inv abs negate sign ceil floor round conjugate real imag is_nan
       is_infinity bitwise_not count_leading_zeros population_count transpose reverse)a

  binary =
    ~w(add subtract multiply divide pow remainder quotient atan2 min max bitwise_and bitwise_or
       bitwise_xor left_shift right_shift equal not_equal greater less greater_equal less_equal
       logical_and logical_or logical_xor concatenate stack)a

  along_an_axis =
    ~w(argmax argmin cumulative_sum cumulative_product cumulative_max cumulative_min sort argsort)a

  window = [window_dimensions: {2, 2}, strides: [2, 2]]

  @calls Enum.concat([
           for(name <- unary, do: {name, [:x], []}),
           for(name <- binary, do: {name, [:x, :y], []}),
           for(name <- along_an_axis, do: {name, [:x], [axis: 1]}),
           for(
             name <- ~w(sum product reduce_max reduce_min all any)a,
             do: {name, [:x], [axes: [1]]}
           ),
           for(
             name <- ~w(window_sum window_product window_max window_min)a,
             do: {name, [:x], window}
           ),
           for(
             name <- [:window_scatter_max, :window_scatter_min],
             do: {name, [:x, :pooled, :scalar], window}
           ),
           for(name <- [:indexed_add, :indexed_put], do: {name, [:x, :rows, :y], []}),
           for(name <- [:iota, :eye], do: {name, [], [shape: {4, 6}, type: :own]}),
           for(name <- [:fft, :ifft], do: {name, [:x], []}),
           for(name <- [:cholesky, :eigh], do: {name, [:square], []}),
           [
             {:as_type, [:x], [type: {:f, 32}]},
             {:as_type, [:x], [type: {:s, 32}]},
             {:as_type, [:pairs], [type: :own]},
             {:bitcast, [:x], [type: :unsigned]},
             {:select, [:rows, :x, :y], []},
             {:clip, [:x, :scalar, :scalar], []},
             {:reshape, [:x], [shape: {24}]},
             {:broadcast, [:x], [shape: {2, 4, 6}]},
             {:pad, [:x, :scalar], [padding: [{1, -1, 1}, {0, 2, 0}]]},
             {:slice, [:x, :start, :start], [lengths: [2, 3]]},
             {:put_slice, [:x, :pooled, :start, :start], []},
             {:take, [:x, :pairs], [axis: 1]},
             {:take_along_axis, [:x, :pairs], [axis: 1]},
             {:gather, [:x, :pairs], []},
             {:top_k, [:x], [k: 2]},
             {:dot, [:square, :x], []},
             {:conv, [:image, :filter], [padding: [{1, 1}, {0, 0}]]},
             {:triangular_solve, [:square, :x], []},
             {:qr, [:x], []}
           ]
         ])

  setup_all do
    EXLA.Test.Libraries.h100_compiler()
    %{plugin: GpuCompiler.plugin()}
  end

  defp compile!(%Graph{} = graph, context, options),
    do: compile!(GpuCompiler.text(graph, options), context, options)

  defp compile!(text, %{plugin: plugin}, options) do
    case GpuCompiler.compile(text, [plugin: plugin] ++ options) do
      {:ok, program} -> program
      {:error, output} -> flunk(output)
    end
  end

  defp typespec({type, shape}, _type) when is_tuple(type), do: Typespec.tensor(type, shape)
  defp typespec(shape, type), do: Typespec.tensor(type, shape)

  # One program for a list of `{call, type}`.
  defp graph(cases) do
    inputs = Enum.uniq(for {{_, names, _}, type} <- cases, name <- names, do: {name, type})
    typespecs = for {name, type} <- inputs, do: typespec(@operands[name], type)

    body = fn parameters ->
      values = Map.new(Enum.zip(inputs, parameters))

      Enum.flat_map(cases, fn {{op, names, options}, {_, bits} = type} ->
        options =
          Keyword.replace_lazy(options, :type, &(%{own: type, unsigned: {:u, bits}}[&1] || &1))

        List.wrap(Graph.op(op, Enum.map(names, &values[{&1, type}]), options))
      end)
    end

    Graph.build(typespecs, body, arguments: :list)
  end

  defp cases(calls, types),
    do: for(call <- calls, type <- types, valid?({call, type}), do: {call, type})

  defp valid?(one) do
    graph([one]) && true
  rescue
    ArgumentError -> false
  end

  # A program that is refused is halved until its faults stand alone.
  defp refusals(cases, context) do
    case {GpuCompiler.compile(GpuCompiler.text(graph(cases)), plugin: context.plugin), cases} do
      {{:ok, _}, _} ->
        []

      {{:error, output}, [{{op, _, _}, type}]} ->
        ["#{op} on #{inspect(type)}: #{output}"]

      {{:error, output}, _} ->
        halves = Enum.chunk_every(cases, ceil(length(cases) / 2))
        with [] <- Enum.flat_map(halves, &refusals(&1, context)), do: ["together: #{output}"]
    end
  end

  defp assert_compiles(cases, context) do
    refused =
      cases
      |> Enum.chunk_every(128)
      |> Task.async_stream(&refusals(&1, context), timeout: :infinity)
      |> Enum.flat_map(fn {:ok, refused} -> refused end)

    assert refused == [], Enum.join(refused, "\n\n")
  end

  defp one_op(op, type, shapes, options \\ []) do
    typespecs = Enum.map(shapes, &Typespec.tensor(type, &1))
    Graph.build(typespecs, &Graph.op(op, &1, options), arguments: :list)
  end

  @tag :every_op
  test "every op on every type that it takes", context do
    cases = cases(@calls, @types)
    assert Enum.dedup(Enum.map(cases, &elem(&1, 0))) == @calls
    assert_compiles(cases, context)
  end

  @tag :cuda_sample
  test "an op of each family, on an awkward type", context do
    chosen = [
      erf_inv: {:bf, 16},
      sin: {:f, 64},
      add: {:s, 4},
      as_type: {:f8_e4m3fn, 8},
      argmax: {:f, 16},
      indexed_add: {:u, 8},
      conv: {:c, 64},
      fft: {:f, 32},
      cholesky: {:f, 32}
    ]

    cases = for {op, type} <- chosen, do: {List.keyfind!(@calls, op, 0), type}
    assert_compiles(cases, context)
  end

  @tag :cuda_sample
  test "libraries get the large products, convolutions and sorts", context do
    shapes = [{8, 64, 32, 32}, {64, 64, 3, 3}]

    typespecs =
      Enum.map(shapes, &Typespec.tensor({:bf, 16}, &1)) ++
        Enum.map([{1024, 1024}, {1_000_000}], &Typespec.tensor({:f, 32}, &1))

    graph =
      Graph.build(typespecs, fn image, filter, matrix, keys ->
        [
          Graph.op(:conv, [image, filter]),
          Graph.op(:dot, [matrix, matrix]),
          Graph.op(:sort, [keys])
        ]
      end)

    program = compile!(graph, context, untuned: true, precision: :highest)
    assert program =~ ~r/= \(?bf16\[.*(__cudnn\$conv|convolution\()/
    refute program =~ "f32[8,"
    assert program =~ ~r/(__cublas\$|__triton.*gemm).*/
    assert program =~ ~r/cub.*sort/i
    assert program =~ ~r/xla_gpu_cuda_data_dir: ".*nvidia.cu13"/
  end

  test "every float sort and argsort reaches the radix sort", context do
    for type <- [f: 16, bf: 16, f: 32, f: 64], {op, direction} <- [sort: :desc, argsort: :asc] do
      program = compile!(one_op(op, type, [{1_000_000}], direction: direction), context, [])
      assert program =~ ~r/cub.*sort/i, "#{op} of #{inspect(type)}"
    end
  end

  test "transforms and triangular systems reach cuFFT and cuBLAS", context do
    assert compile!(one_op(:fft, {:c, 64}, [{64, 1024}]), context, []) =~ "fft_type=FFT"

    assert compile!(one_op(:triangular_solve, {:f, 32}, [{512, 512}, {512, 512}]), context, []) =~
             "__cublas$triangularSolve"
  end

  test "large factorisations compile, and round no product", context do
    for op <- [:cholesky, :qr, :eigh] do
      program = compile!(one_op(op, {:f, 32}, [{2, 300, 300}]), context, [])

      products =
        for line <- String.split(program, "\n"), line =~ ~r/ dot\(|__cublas\$[lg]/, do: line

      # XLA's eigh is made of rotations, and has no product that it could round.
      assert products == [] == (op == :eigh)
      assert Enum.reject(products, &(&1 =~ ~r/highest/i)) == []
    end
  end

  test "branches, loops and folds", context do
    graph =
      Graph.build([Typespec.tensor({:f, 32}, {4, 6}), Typespec.tensor({:f, 32}, {})], fn x,
                                                                                         limit ->
        add = &Graph.op(:add, [&1, &2])
        nested = &hd(Graph.branch(&1, fn -> add.(&1, &2) end, fn -> &2 end))

        Graph.while(
          [x, limit],
          &Graph.op(:less, [Graph.op(:sum, [&1]), &2]),
          &(Graph.branch(&2, fn -> add.(&1, &1) end, fn -> Graph.op(:exp, [&1]) end) ++ [&2])
        ) ++
          [
            Graph.reduce(x, limit, [axes: [1]], add),
            Graph.window_reduce(x, limit, [window_dimensions: {2, 2}], add),
            Graph.reduce(x, limit, [axes: [0]], nested)
          ]
      end)

    assert compile!(graph, context, []) =~ ~r/ while\(.* conditional\(| conditional\(.* while\(/s
  end

  @tag :cuda_sample
  test "callbacks stay, and a donated argument is reused", context do
    types = [{{:f, 32}, {4, 6}}, {{:s, 4}, {3}}]
    {parameters, nodes} = Enum.map_reduce(types, %Nodes{}, &Nodes.add(&2, {:parameter, &1}, []))
    call = &{:effect, {:call, 0}, &1}
    {results, nodes} = Nodes.add(nodes, call.(types), parameters, 2)
    {results, nodes} = Nodes.add(nodes, call.(types), results, 2)

    graph = %Graph{nodes: nodes, main: {parameters, results}}
    program = compile!(graph, context, aliases: [{0, 0}])
    assert length(String.split(program, ~s(custom_call_target="exla_ordered"))) == 3
    assert program =~ "input_output_alias={ {0}: (0, {}"
  end

  test "a wait, a store and a signal stay in order, as calls that may be queued", context do
    types = [{{:u, 64}, {}}, {{:u, 64}, {}}, {{:s, 64}, {3}}, frame = {{:f, 32}, {64}}]

    {[pad, slot, numbers, x] = parameters, nodes} =
      Enum.map_reduce(types, %Nodes{}, &Nodes.add(&2, {:parameter, &1}, []))

    {x, nodes} =
      for {effect, operands} <- [
            {{:signal, :equal, :none, 5}, [pad, numbers]},
            {{:store, true}, [slot]},
            {{:signal, :always, :add, nil}, [pad, numbers]}
          ],
          reduce: {x, nodes} do
        {x, nodes} -> Nodes.add(nodes, {:effect, effect, [frame]}, operands ++ [x])
      end

    program = compile!(%Graph{nodes: nodes, main: {parameters, [x]}}, context, [])

    actions =
      Regex.scan(~r/exla_ordered.*action = "(\w+)".*queued = "true"/, program, capture: [1])

    assert actions == [["signal"], ["store"], ["signal"]]
  end

  test "the kernels that queue signals assemble", context do
    linker = Path.expand("../../../nvidia/cu13/lib/libnvJitLink.so.13", context.plugin)
    arguments = ["test/support/assemble_ptx.py", linker, "native/exla_cuda/src/request.ptx"]
    assert {"", 0} = System.cmd("python3", arguments, stderr_to_stdout: true)
  end

  test "an all-reduce is two of our calls with a kernel between them", context do
    types = [{{:bf, 16}, {1001}}, {{:f, 32}, {64, 64}}]
    name = {{:u, 8}, {4}}
    add = &Nodes.add(&2, {:parameter, &1}, [])
    {parameters, nodes} = Enum.map_reduce([name | types], %Nodes{}, add)
    call = {:effect, {:collective, {:all_reduce, :mean}, 0, 3, 0, nil}, types}
    {results, nodes} = Nodes.add(nodes, call, parameters, 2)

    program = compile!(%Graph{nodes: nodes, main: {parameters, results}}, context, [])
    assert length(String.split(program, ~s(custom_call_target="exla_ordered"))) == 3
    assert program =~ "bf16[3,334]" and program =~ ~r/f32\[(1,)?334\]\S* add\(/
  end

  test "with the flags that a CUDA client starts with, division and roots are correctly rounded" do
    peer = EXLA.Test.Cuda.double_peer()
    Peer.call(peer, EXLA.Client, :fetch!, [:cuda])
    {_, flags} = List.keyfind!(EXLA.Test.Cuda.log(peer), "XLA_FLAGS", 0)

    x = EXLA.Typespec.tensor({:f, 32}, {1024})
    text = GpuCompiler.text(Graph.build([x, x], &Graph.op(:sqrt, [Graph.op(:divide, [&1, &2])])))
    assert {:ok, ptx} = GpuCompiler.ptx(text, env: [{"XLA_FLAGS", flags}])
    assert Regex.scan(~r/(?:div|sqrt)\.\w+/, ptx) |> Enum.uniq() == [["div.rn"], ["sqrt.rn"]]
  end

  test "a product whose contracted axis is split over two GPUs is summed across them", context do
    graph = one_op(:dot, {:f, 32}, [{64, 128}, {128, 32}])
    options = [sharding: {{2}, [[[], [0]], [[0], []]]}, partitions: 2]
    program = compile!(graph, context, options)
    assert program =~ "all-reduce"
    # Memory space 1 comes from an allocator that gets only what `:memory_fraction` leaves over.
    refute program =~ "S(1)"
  end

  if Code.ensure_loaded?(Nx) do
    test "the list above has every op of the backend" do
      ops = Keyword.keys(EXLA.Ops.plain() ++ EXLA.Ops.structured())
      assert ops -- Enum.map(@calls, &elem(&1, 0)) == [:squeeze]
    end

    test "the linear algebra that Nx defines, and a gradient through a factorisation", context do
      [
        &Nx.LinAlg.svd/1,
        &{Nx.LinAlg.lu(&1), Nx.LinAlg.solve(&1, &1), Nx.LinAlg.determinant(&1)},
        &Nx.Defn.grad(&1, fn a ->
          a |> Nx.LinAlg.qr() |> then(fn {q, r} -> Nx.sum(Nx.add(q, r)) end)
        end)
      ]
      |> Enum.map(&EXLA.to_mlir_module(&1, [Nx.template({24, 24}, :f32)], target: :cuda))
      |> Enum.each(&assert(compile!(&1.mlir_module, context, []) =~ "ENTRY"))
    end
  end
end

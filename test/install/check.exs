alias EXLA.{DeviceBuffer, Executable, Graph, Pointer, Typespec}

{:ok, _} = Application.ensure_all_started(:exla)
typespec = Typespec.tensor({:u, 8}, {3})
square = Executable.compile(Graph.build([typespec], &Graph.op(:multiply, [&1, &1])))
[result] = Executable.run(square, [DeviceBuffer.place_on_device(<<1, 2, 3>>, typespec)])
%{handle: handle} = Pointer.export(result, mode: :ipc)
{<<1, 4, 9>>, 0} = System.cmd("head", ["-c3", "/dev/shm" <> handle])

if System.get_env("EXLA_NX") != "none" and Code.ensure_loaded?(Nx) do
  handle = EXLA.Shared.publish(%{x: EXLA.jit_apply(&Nx.multiply(&1, &1), [Nx.tensor([1, 2, 3])])})
  [1, 4, 9] = Nx.to_list(EXLA.Shared.open(handle).x)
end

IO.puts("It computes, and another process reads the result.")

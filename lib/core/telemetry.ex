defmodule EXLA.Telemetry do
  @moduledoc false
  # Emits events under `[:exla]`. A build without Nx has no `:telemetry` either, and emits none.

  alias EXLA.Typespec

  @spec emit([atom], map, map) :: :ok
  if Code.ensure_loaded?(Nx) do
    def emit(event, measurements, metadata),
      do: :telemetry.execute([:exla | event], measurements, metadata)
  else
    def emit(_event, _measurements, _metadata), do: :ok
  end

  @doc "Runs `fun`, and emits `[:exla, :sharing, action]` for tensors of these types."
  @spec sharing(atom, [{Typespec.type(), tuple}], map, (-> result)) :: result when result: term
  def sharing(action, types, metadata, fun) do
    start = System.monotonic_time()
    result = fun.()
    shared(action, types, metadata, start)
    result
  end

  @doc "Emits the event of `sharing/4`, for work that began at `start`."
  @spec shared(atom, [{Typespec.type(), tuple}], map, integer) :: :ok
  def shared(action, types, metadata, start) do
    bytes = Enum.reduce(types, 0, &(Typespec.byte_size(Typespec.from_native(&1)) + &2))
    emit([:sharing, action], %{bytes: bytes, duration: System.monotonic_time() - start}, metadata)
  end
end

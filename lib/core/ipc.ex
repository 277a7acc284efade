defmodule EXLA.IPC do
  @moduledoc false
  # Gives one tensor's memory to other OS processes, and takes theirs, in the NIF's own terms. Both
  # pointers and buffers that came from another node are built on it.

  alias EXLA.{Native, NIF, Telemetry, Typespec}

  @typep native_type :: {Typespec.type(), tuple}

  @doc "Returns `{nil, handle}`."
  @spec export(reference, native_type, non_neg_integer | nil, boolean, non_neg_integer | nil) ::
          {nil, binary}
  def export(ref, type, permissions, cuda_ipc?, lease),
    do: call!(:export, type, &NIF.export_shared(&1, ref, permissions, cuda_ipc?, lease))

  @doc "`destination` is from `EXLA.Client.destination/1`."
  @spec import(binary, native_type, tuple) :: {reference, atom, non_neg_integer}
  def import(handle, type, destination),
    do: call!(:import, type, &NIF.import_shared(&1, handle, type, destination))

  defp call!(action, type, call),
    do: Telemetry.sharing(action, [type], %{}, fn -> Native.call!(call) end)
end

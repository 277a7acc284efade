defmodule EXLA.Remote do
  @moduledoc false
  # Buffers and executables that came in a message from another node. Their references mean nothing
  # here, but still do on that node for as long as it holds them.

  alias EXLA.{DeviceBuffer, Pointer, Typespec}

  # Below this, sending the bytes is quicker than making a segment.
  @shared_from 65_536

  @remedy "Sending a tensor does not keep it alive. Have its node hold on to it, " <>
            "or send EXLA.Shared.portable(tensor)"

  @doc "Returns a buffer of this node: a view if the two nodes share memory, or else a copy."
  @spec localize(DeviceBuffer.t()) :: DeviceBuffer.t()
  def localize(%DeviceBuffer{ref: ref, typespec: typespec} = buffer) when node(ref) != node() do
    view = Typespec.byte_size(typespec) >= @shared_from && view(buffer)
    view || DeviceBuffer.place_on_device(DeviceBuffer.read(buffer), typespec, :host)
  end

  def localize(%DeviceBuffer{} = buffer), do: buffer

  defp view(buffer) do
    pointer = call!(buffer, __MODULE__, :export, [buffer, host()])
    pointer && Pointer.import(pointer, buffer.typespec, client: :host)
  rescue
    # Distribution may still work, and if the buffer is gone it will say so.
    EXLA.Error -> nil
  end

  @doc "Runs on the buffer's node."
  @spec export(DeviceBuffer.t(), term) :: Pointer.t() | nil
  def export(buffer, host) do
    on_host? = EXLA.Client.fetch!(buffer.client_name).platform == :host
    if on_host? and host == host(), do: Pointer.export(buffer, mode: :ipc)
  end

  @doc "Calls a function on the node that `resource` belongs to."
  @spec call!(%{:ref => reference, optional(atom) => term}, module, atom, list) :: term
  def call!(%{ref: ref}, module, function, arguments) do
    case :erpc.call(node(ref), __MODULE__, :serve, [ref, module, function, arguments]) do
      {:ok, value} -> value
      {:error, %ArgumentError{message: message}} -> fail(ref, message)
      {:error, exception} -> raise exception
    end
  catch
    :error, {:erpc, _} -> fail(ref, "the node cannot be reached")
  end

  @doc "Runs on the resource's node."
  @spec serve(reference, module, atom, list) :: {:ok, term} | {:error, Exception.t()}
  def serve(ref, _module, _function, _arguments) when node(ref) != node() do
    {:error, %ArgumentError{message: "it belongs to a node that is not distributed"}}
  end

  def serve(_ref, module, function, arguments) do
    {:ok, apply(module, function, arguments)}
  rescue
    exception -> {:error, exception}
  end

  @spec fail(reference, String.t()) :: no_return
  defp fail(ref, cause) do
    raise EXLA.Error,
      reason: :remote,
      message: "cannot use a value of node #{node(ref)}: #{cause}. #{@remedy}"
  end

  # Equal on two nodes if they see the same /dev/shm as the same user.
  defp host do
    with nil <- :persistent_term.get(__MODULE__, nil) do
      field = fn path, key -> with {:ok, stat} <- File.stat(path), do: Map.fetch!(stat, key) end

      identity =
        {File.read("/proc/sys/kernel/random/boot_id"), field.("/dev/shm", :major_device),
         field.("/proc/self", :uid)}

      :persistent_term.put(__MODULE__, identity)
      identity
    end
  end
end

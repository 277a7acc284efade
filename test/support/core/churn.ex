defmodule EXLA.Test.Churn do
  @moduledoc false
  # Exports or imports as fast as it can, passing pointers through a file. A wrong byte or an
  # unexpected error ends the loop, and then `progress/0` raises.

  alias EXLA.{DeviceBuffer, Pointer}
  alias EXLA.Test.Helpers

  def start(role, mailbox) do
    :persistent_term.put(__MODULE__, :counters.new(1, []))
    Process.register(spawn(fn -> loop(role, mailbox, []) end), __MODULE__)
  end

  def progress do
    Process.whereis(__MODULE__) || raise "the loop has died"
    :counters.get(:persistent_term.get(__MODULE__), 1)
  end

  defp loop(role, mailbox, held) do
    held = Enum.take(step(role, mailbox) ++ held, 3)

    for {byte, buffer} <- held do
      true =
        DeviceBuffer.read(buffer) == :binary.copy(<<byte>>, elem(buffer.typespec.shape, 0))
    end

    if held != [], do: :counters.add(:persistent_term.get(__MODULE__), 1, 1)
    loop(role, mailbox, held)
  end

  defp step(:export, mailbox) do
    byte = :rand.uniform(255)
    buffer = Helpers.bytes(:binary.copy(<<byte>>, :rand.uniform(2_000_000)), shared: byte > 128)

    File.write!(
      mailbox <> ".new",
      :erlang.term_to_binary({byte, Pointer.export(buffer, mode: :ipc, lease: 0)})
    )

    File.rename!(mailbox <> ".new", mailbox)
    [{byte, buffer}]
  end

  defp step(:import, mailbox) do
    with {:ok, message} <- File.read(mailbox),
         {byte, pointer} = :erlang.binary_to_term(message) do
      view = Pointer.import(pointer, Helpers.bytes_spec(pointer.data_size))
      Pointer.export(view, mode: :ipc, lease: 0)
      [{byte, view}]
    else
      {:error, :enoent} -> []
    end
  rescue
    error in EXLA.Error ->
      if error.reason == :stale_pointer, do: [], else: reraise(error, __STACKTRACE__)
  end
end

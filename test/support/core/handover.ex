defmodule EXLA.Test.Handover do
  @moduledoc false
  # Passes numbered, checksummed payloads through one slot, with a pad that says whose turn it is.

  alias EXLA.{Client, DeviceBuffer, Native, NIF, Pointer, Signal, Typespec}

  @typespec Typespec.tensor({:u, 8}, {1032})

  def slot do
    DeviceBuffer.new(
      Native.call!(
        &NIF.slot_new(&1, Typespec.to_native(@typespec), Client.place(:host, 0), 0o600)
      ),
      @typespec
    )
  end

  def produce(pad, slot, count) do
    Enum.each(1..count, fn n ->
      :ok = Signal.wait(pad, [0], value: 0, timeout: 60_000)
      body = :binary.copy(<<:erlang.phash2(n)::32>>, 256)

      {:ok, :ok} =
        NIF.slot_write(
          nil,
          slot.ref,
          {{:u, 8}, {1032}, <<n::32, body::binary, :erlang.crc32(body)::32>>}
        )

      # Now and then the other side is given time to park, so that waking it is tested too.
      if rem(n, 500) == 0, do: Process.sleep(1)
      0 = Signal.signal(pad, [0])
    end)
  end

  def consume(pad_pointer, slot_pointer, count) do
    {pad, slot} = {Signal.from_pointer(pad_pointer), Pointer.import(slot_pointer, @typespec)}

    Enum.count(1..count, fn n ->
      :ok = Signal.wait(pad, [0], timeout: 60_000)
      <<number::32, body::binary-size(1024), checksum::32>> = DeviceBuffer.read(slot)
      1 = Signal.signal(pad, [0], value: 0)
      number == n and checksum == :erlang.crc32(body)
    end)
  end
end

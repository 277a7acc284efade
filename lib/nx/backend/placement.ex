defmodule EXLA.Backend.Placement do
  @moduledoc false
  # Chooses the device for work that takes more than one call to the NIF, which otherwise chooses.

  alias EXLA.{Client, DeviceBuffer, Tensors}
  alias Nx.Tensor

  @doc "Where an op on these arguments belongs, as options: on an accelerator if any of them is."
  @spec of(list) :: keyword
  def of(arguments) do
    rank = &{&1.typespec.shape != {}, Client.fetch!(&1.client_name).platform != :host}

    case arguments |> local_buffers() |> Enum.max_by(rank, fn -> nil end) do
      nil -> [client: :host]
      buffer -> location(buffer)
    end
  end

  @doc """
  If the parts of a concatenation or a stack are on several devices, returns the last one's, and moves
  those that the NIF would refuse to. Joining is how the results of several devices are collected, so
  it needs no automatic transfers.
  """
  @spec together([Tensor.t()]) :: {[Tensor.t()], keyword | nil}
  def together(parts) do
    case parts |> local_buffers() |> Enum.dedup_by(&{&1.client_name, &1.device_id}) do
      [_, _ | _] ->
        target = of(Enum.reverse(parts))
        {Enum.map(parts, &move(&1, target)), target}

      _ ->
        {parts, nil}
    end
  end

  defp move(tensor, target) do
    with [buffer] <- local_buffers([tensor]),
         true <- location(buffer) != target,
         false <- Client.fetch!(buffer.client_name).automatic_transfers do
      copy = DeviceBuffer.copy_to_device(buffer, target[:client], target[:device_id])
      Tensors.with_buffer(tensor, copy)
    else
      _ -> tensor
    end
  end

  defp local_buffers(arguments) do
    for %Tensor{data: %{buffer: %DeviceBuffer{ref: ref} = buffer}} <- arguments,
        node(ref) == node(),
        do: buffer
  end

  defp location(buffer), do: [client: buffer.client_name, device_id: buffer.device_id]
end
